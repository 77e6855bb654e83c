#pragma once

// Layers of experts that lie partly on a GPU and partly in host memory. `Moe` is the layer.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "sprat/activation.h"
#include "sprat/expert.h"
#include "sprat/thread_pool.h"

namespace sprat {

struct HybridOptions {
  /// The experts that start on the GPU; all of them if there is no list. The rest run on the CPU.
  std::optional<std::vector<int32_t>> gpu_experts{};
  /// Layers with equal options share one pool. By default it leaves a core to the calling thread.
  ThreadPoolOptions threads{};
  /// Takes the pool's place. It is called from a thread of sprat's, and from one that builds a
  /// layer.
  std::shared_ptr<Executor> executor{};
  /// From this many tokens, the CPU's experts stream through the GPU. A cost model sets the
  /// default.
  std::optional<int64_t> stream_from_tokens{};
  /// After this long without the CPU's answer, a call fails.
  std::chrono::milliseconds cpu_timeout = std::chrono::seconds(60);
};

/// What a hybrid layer has done since it was built or last rebalanced.
struct HybridUsage {
  std::vector<int64_t> routes;  ///< For each expert.
  int64_t cpu_calls = 0;
  double cpu_seconds = 0;  ///< From seeing a call to answering it.
};

/// All that `experts_that_fit` needs to know of a layer.
struct ExpertLayerSize {
  Expert largest;
  int64_t experts = 0;
  Activation activation{};
};

/// How many experts of each layer fit in `bytes` of a GPU's memory, beside the workspace of a call
/// with that many tokens and routes. It is the count of the largest layer if they all fit.
int64_t experts_that_fit(std::span<const ExpertLayerSize> layers, Device device, size_t bytes,
                         int64_t tokens, int64_t top_k);

}  // namespace sprat
