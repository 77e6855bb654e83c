#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "sprat/activation.h"
#include "sprat/activations.h"
#include "sprat/context.h"
#include "sprat/expert.h"
#include "sprat/hybrid.h"

namespace sprat {

inline constexpr int kMostExperts = 4096;
inline constexpr int kMostRoutes = 64;  ///< Of one token.

struct MoeOptions {
  Device device = Device::cpu();
  Activations activations = Activations::Auto;
  Activation activation{};
  /// The routing weight multiplies each expert's input, and not its output.
  bool weight_on_input = false;
  /// The share of a call's routes that are expected to name one of these experts, as on one rank
  /// of several. It only guides the cost models.
  double route_share = 1;
  /// For a layer on a GPU that keeps some experts in host memory.
  HybridOptions hybrid{};
};

/// Which experts each token takes: two matrices [tokens, top_k] on the layer's device.
struct Routing {
  /// int32 or int64. Ids outside [0, experts) are skipped, and their weights never count. An id may
  /// be repeated.
  ConstMatrixView ids;
  ConstMatrixView weights;  ///< fp32, fp16 or bf16.
};

/// What a call of a mixture-of-experts layer runs.
struct MoeLaunch {
  Activations activations = Activations::Wide;  ///< For the whole layer; never `Auto`.
  std::string kernel;                           ///< For people to read.
};

/// y[t] = sum over j of weights[t, j] * expert[ids[t, j]](x[t]), with the experts packed for one
/// device. Like `Linear`, a layer is immutable, and copies share the packed weights.
///
/// A hybrid layer takes and gives tensors on its GPU, and runs some experts on the CPU meanwhile.
/// Its calls take turns: eager ones see to that, and graphs that hold it must share a stream.
/// Destroying it waits for the GPU.
class Moe {
 public:
  /// The experts have one shape, and may differ in format. The layer does not keep them.
  explicit Moe(std::span<const Expert> experts, const MoeOptions& options = {},
               const PackContext& context = {});

  int64_t experts() const;
  int64_t hidden_features() const;
  int64_t intermediate_features() const;
  const MoeOptions& options() const;

  /// Bytes taken from the allocator, and those of them that are host memory.
  size_t nbytes() const;
  size_t host_nbytes() const;

  /// Enough for any input of up to `tokens` rows with `top_k` routes each. It stops growing at long
  /// prompts, which go in chunks.
  size_t workspace_bytes(int64_t tokens, int64_t top_k) const;

  /// The choice of activations depends only on the schemes, shapes, device and these counts.
  MoeLaunch launch(int64_t tokens, int64_t top_k, DType dtype = DType::BF16) const;

  /// `x` and `y` are [tokens, hidden_features], under the rules of `Linear::forward`. A token with
  /// no expert gets zeros.
  void forward(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
               const RunContext& context) const;

  // The rest is for hybrid layers, and is harmless on any other.

  /// `forward` in two steps, between which the caller can queue work for the GPU to do while the
  /// CPU runs. The first reads `x` and the routing, and returns a ticket for the second. Until then
  /// `y` and the workspace are in use, and another call of the layer makes the ticket void.
  [[nodiscard]] uint64_t submit(const ConstMatrixView& x, const Routing& routing,
                                const MatrixView& y, const RunContext& context) const;
  void collect(uint64_t ticket, Stream stream) const;

  /// A call whose CPU half fails gives NaN. This then throws, once, with the cause; so does the
  /// next call. It does not wait for calls in flight.
  void check() const;

  /// In ascending order.
  std::vector<int32_t> gpu_experts() const;

  /// It waits for the GPU. Only a hybrid layer counts anything.
  HybridUsage usage() const;

  /// Swaps up to `most_moves` of the CPU's busiest experts with the GPU's idlest, starts counting
  /// anew, and returns how many came to the GPU. Captured graphs stay valid. It waits for the GPU,
  /// and no graph may be launched meanwhile. The allocator supplies room for two experts.
  int64_t rebalance(int64_t most_moves = kMostExperts, const Allocator& allocator = allocate);

  /// Changes the model's output, for speed. In calls of up to 32 tokens, the `routes` lightest
  /// routes of each token are left out if they are the CPU's, and are added to the output of the
  /// call of `next` that follows. The two layers then serve one sequence of calls at a time.
  /// Link layers before capturing a call that might stream.
  void defer_to(Moe& next, int routes);

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace sprat
