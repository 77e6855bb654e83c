#include "cuda/planner.h"

#include <algorithm>
#include <limits>

#include "cuda/cost_model.h"

namespace sprat::cuda {
namespace {

/// Up to here an mma.sync tile takes all tokens, which that kernel's one-warp teams rely on.
constexpr int kFewTokens = 32;
/// Narrower tasks than the widest that a kernel takes are tried down to this share of them.
constexpr int kMostTaskCuts = 8;

/// Leaves out kernels that are mostly padding for this demand, or mostly repeated decoding.
bool suits(const Gpu& gpu, const PackedShape& weight, const Kernel& kernel, const Demand& demand) {
  const int width = kernel.tile.tokens;
  const bool is_grouped = demand.groups != 0;
  if (kernel.operand != demand.operand ||
      (is_grouped && (width < demand.tokens ||
                      kernel.family != Planner::family_for_groups(gpu, demand.tokens)))) {
    return false;
  }
  if (kernel.family == Family::Wgmma) {
    return !kernel.tile.is_transposed ||
           (weight.has_panel_scales && weight.has_chunk_scales(kernel.operand));
  }
  return kernel.duty == demand.duty() && (width == kGroupTokens || width < 2 * demand.tokens) &&
         width >= std::min(demand.tokens, kFewTokens);
}

/// Calls `visit` with each width that cuts the tokens into fewer tasks than the next narrower.
template <class Visitor>
void for_each_task_width(BlockTile tile, int tokens, Visitor visit) {
  const int narrowest = std::min(tokens, tile.tokens) / kMostTaskCuts;
  int fewest = std::numeric_limits<int>::max();
  for (int width = task_width(tile, std::max(narrowest, 1)); width <= tile.tokens;
       width = task_width(tile, width + 1)) {
    if (ceil_div(tokens, width) == fewest) continue;
    fewest = ceil_div(tokens, width);
    visit(width);
  }
}

}  // namespace

Planner::Planner(const Gpu& gpu, const PackedShape& weight)
    : gpu_(gpu), weight_(weight), kernels_(KernelSet::get(gpu, weight.format_index)) {}

Family Planner::family_for_groups(const Gpu& gpu, int slots) {
  return gpu.uses_wgmma && slots >= kFewTokens ? Family::Wgmma : Family::Mma;
}

void Planner::for_each_candidate(const Demand& demand,
                                 const std::function<void(const Plan&)>& visit) const {
  const auto offer = [&](Tiling tiling) {
    if (const auto plan = Plan::make(gpu_, kernels_, weight_, demand, tiling)) visit(*plan);
  };
  for (int index = 0; index < std::ssize(kernels_.matrix_kernels()); ++index) {
    const Kernel& kernel = kernels_.matrix_kernels()[index];
    if (!suits(gpu_, weight_, kernel, demand)) continue;
    if (kernel.family == Family::Mma) {
      for (int splits = 1; splits <= MmaSchedule::most_teams(kernel.tile.row_warps); splits *= 2)
        offer({index, splits});
    } else if (demand.groups != 0) {
      offer({index});
    } else {
      const int most_teams = kernel.tile.warp_tiles == 1 && !kernel.tile.is_transposed ? 2 : 1;
      for_each_task_width(kernel.tile, demand.tokens, [&](int width) {
        for (int teams = 1; teams <= most_teams; ++teams) {
          for (int splits = 1; splits <= WgmmaSchedule::kMostSplits; ++splits) {
            offer({index, splits, width, teams});
          }
        }
      });
    }
  }
}

Planner::Choice Planner::choose(const Demand& demand) const {
  return choices_.get(demand, [&] {
    Choice choice{{}, std::numeric_limits<double>::infinity()};
    const auto keep_faster = [&](const Plan& plan) {
      const double time = microseconds(demand, plan);
      if (time < choice.microseconds) choice = {plan.tiling, time};
    };
    for_each_candidate(demand, std::cref(keep_faster));  // A reference is stored in place.
    return choice;
  });
}

Plan Planner::best(const Demand& demand) const {
  return Plan::make(gpu_, kernels_, weight_, demand, choose(demand).tiling).value();
}

double Planner::least_microseconds(const Demand& demand) const {
  return choose(demand).microseconds;
}

double Planner::microseconds(const Demand& demand, const Plan& plan) const {
  return product_microseconds(gpu_, weight_, demand, plan);
}

}  // namespace sprat::cuda
