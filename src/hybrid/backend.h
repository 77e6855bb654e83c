#pragma once

// What the layers call. It needs no CUDA header, and a build without CUDA has it too.

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "core/packed_experts.h"
#include "hybrid/deferral.h"

namespace sprat::hybrid {

/// Experts on both devices. Each method is as in `Moe`, which has checked its arguments.
class Layer : public PackedExperts {
 public:
  virtual size_t host_nbytes() const = 0;
  virtual std::vector<int32_t> gpu_experts() const = 0;
  virtual HybridUsage usage() const = 0;
  virtual int64_t rebalance(int64_t most_moves, const Allocator& allocator) = 0;

  virtual uint64_t submit(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
                          const RunContext& context) const = 0;
  virtual void collect(uint64_t ticket, Stream stream) const = 0;
  virtual void check() const = 0;

  /// Whether one thread serves both layers, and so in the order of their calls.
  virtual bool shares_threads_with(const Layer& other) const = 0;
  /// That thread serves no layer for as long as this is held.
  virtual std::unique_lock<std::mutex> pause() const = 0;
};

/// The experts and the options have been checked, and at least one expert stays on the CPU.
std::unique_ptr<Layer> pack_experts(std::span<const Expert> experts, const MoeOptions& options,
                                    const PackContext& context, std::shared_ptr<Deferral> deferral);

/// As in sprat/hybrid.h, with checked arguments.
int64_t experts_that_fit(std::span<const ExpertLayerSize> layers, int device, size_t bytes,
                         int64_t tokens, int64_t top_k);

}  // namespace sprat::hybrid
