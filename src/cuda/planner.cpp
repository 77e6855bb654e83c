#include "cuda/planner.h"

#include <algorithm>
#include <limits>

#include "cuda/cost_model.h"

namespace sprat::cuda {
namespace {

constexpr int kMostMmaTeams = 32;
constexpr int kNarrowestWgmmaTokens = 32;

/// Leaves out kernels that are mostly padding for this demand, or mostly repeated decoding.
bool suits(const Gpu& gpu, const Kernel& kernel, const Demand& demand) {
  const bool is_mma = kernel.family == Family::Mma;
  const int width = kernel.tile.tokens;
  if (kernel.operand != demand.operand || (is_mma && kernel.is_grouped != (demand.groups != 0)))
    return false;
  if (width > (is_mma ? kGroupTokens : kNarrowestWgmmaTokens) && width >= 2 * demand.tokens)
    return false;
  if (demand.groups != 0) {
    return width >= demand.tokens &&
           kernel.family == Planner::family_for_groups(gpu, demand.tokens);
  }
  // Below 32 tokens a tile takes them all, which the mma.sync kernel's one-warp teams rely on.
  return width >= std::min(demand.tokens, kNarrowestWgmmaTokens);
}

}  // namespace

Planner::Planner(const Gpu& gpu, const PackedShape& weight)
    : gpu_(gpu), weight_(weight), kernels_(KernelSet::get(gpu, weight.format_index)) {}

Family Planner::family_for_groups(const Gpu& gpu, int slots) {
  return gpu.uses_wgmma && slots >= kNarrowestWgmmaTokens ? Family::Wgmma : Family::Mma;
}

void Planner::for_each_candidate(const Demand& demand,
                                 const std::function<void(Tiling, const Plan&)>& visit) const {
  for (size_t index = 0; index < kernels_.matrix_kernels().size(); ++index) {
    const Kernel& kernel = kernels_.matrix_kernels()[index];
    if (!suits(gpu_, kernel, demand)) continue;
    const bool is_mma = kernel.family == Family::Mma;
    for (Tiling tiling{.kernel = static_cast<int>(index)};
         tiling.splits <= (is_mma ? kMostMmaTeams : WgmmaSchedule::kMostSplits);
         tiling.splits += is_mma ? tiling.splits : 1) {
      if (const auto plan = Plan::make(gpu_, kernels_, weight_, demand, tiling))
        visit(tiling, *plan);
    }
  }
}

Planner::Choice Planner::choose(const Demand& demand) const {
  return choices_.get(demand, [&] {
    Choice choice{{}, std::numeric_limits<double>::infinity()};
    const auto keep_faster = [&](Tiling tiling, const Plan& plan) {
      const double time = microseconds(demand, plan);
      if (time < choice.microseconds) choice = {tiling, time};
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
