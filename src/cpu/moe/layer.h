#pragma once

#include <memory>
#include <vector>

#include "core/packed_experts.h"
#include "cpu/kernel_set.h"
#include "cpu/pack.h"

namespace sprat::cpu {

class ExpertLayer : public PackedExperts {
 public:
  /// What `launch` reports, without its allocations.
  virtual Activations activations(int64_t tokens, int64_t top_k) const = 0;
};

/// A layer over weights that are packed already, in the order of `unpacked_weights`. A hybrid layer
/// builds a new one whenever its experts have changed places.
std::unique_ptr<ExpertLayer> experts_over(const KernelSet& kernels,
                                          std::vector<PackedWeight> weights,
                                          const MoeOptions& options);

}  // namespace sprat::cpu
