#pragma once

#include <array>
#include <atomic>
#include <functional>

#include "cuda/plan.h"

namespace sprat::cuda {

/// Chooses how to run one weight's products. Safe to use from several threads.
class Planner {
 public:
  /// `gpu` is the current device.
  Planner(const Gpu& gpu, const PackedShape& weight);

  const Gpu& gpu() const { return gpu_; }
  const PackedShape& weight() const { return weight_; }
  const KernelSet& kernels() const { return kernels_; }

  /// Calls `visit` with every plan that is worth estimating.
  void for_each_candidate(int tokens, Operand operand,
                          const std::function<void(Tiling, const Plan&)>& visit) const;

  /// The candidate that the cost model expects to be fastest. Never allocates.
  Plan best(int tokens, Operand operand) const;

  double microseconds(int tokens, const Plan& plan) const;

 private:
  Gpu gpu_;
  PackedShape weight_;
  const KernelSet& kernels_;
  /// Recent answers, as (question << 32) | tiling. A search takes as long as several launches.
  mutable std::array<std::atomic<uint64_t>, 61> remembered_{};
};

}  // namespace sprat::cuda
