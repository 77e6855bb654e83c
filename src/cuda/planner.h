#pragma once

#include <functional>

#include "cuda/memo.h"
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

  /// The kernels that multiply groups of up to that many slots. One family takes them all, so that
  /// a route's bits do not depend on which group it lands in.
  static Family family_for_groups(const Gpu& gpu, int slots);

  /// Calls `visit` with every plan that is worth estimating. A linear layer always has one.
  void for_each_candidate(const Demand& demand,
                          const std::function<void(const Plan&)>& visit) const;

  /// The candidate that the cost model expects to be fastest. Never allocates.
  Plan best(const Demand& demand) const;

  /// The estimate for that candidate; infinite if there is none.
  double least_microseconds(const Demand& demand) const;

  double microseconds(const Demand& demand, const Plan& plan) const;

 private:
  struct Choice {
    Tiling tiling;
    double microseconds;
  };

  Choice choose(const Demand& demand) const;

  Gpu gpu_;
  PackedShape weight_;
  const KernelSet& kernels_;
  Memo<Demand, Choice> choices_;
};

}  // namespace sprat::cuda
