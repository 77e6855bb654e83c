#pragma once

#include <array>
#include <functional>
#include <mutex>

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

  /// The estimate for that candidate.
  double least_microseconds(int tokens, Operand operand) const;

  double microseconds(int tokens, const Plan& plan) const;

 private:
  struct Choice {
    int64_t question = 0;  ///< The token count and the operand.
    Tiling tiling{};
    float microseconds = 0;
  };

  Choice choose(int tokens, Operand operand) const;

  Gpu gpu_;
  PackedShape weight_;
  const KernelSet& kernels_;
  /// Recent choices. A search takes as long as several launches.
  mutable std::array<Choice, 61> remembered_{};
  mutable std::mutex mutex_;
};

}  // namespace sprat::cuda
