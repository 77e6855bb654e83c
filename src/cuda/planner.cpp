#include "cuda/planner.h"

#include <algorithm>
#include <limits>

#include "cuda/cost_model.h"

namespace sprat::cuda {
namespace {

constexpr int kMostMmaTeams = 32;

/// Leaves out kernels that are mostly padding at this token count, or mostly repeated decoding.
bool suits(const Kernel& kernel, int tokens) {
  const int smallest = kernel.family == Family::Mma ? kGroupTokens : 32;
  if (kernel.tile.tokens > smallest && kernel.tile.tokens >= 2 * tokens) return false;
  // Below 32 tokens a tile takes them all, which the mma.sync kernel's one-warp teams rely on.
  return kernel.tile.tokens >= std::min(tokens, 32);
}

}  // namespace

Planner::Planner(const Gpu& gpu, const PackedShape& weight)
    : gpu_(gpu), weight_(weight), kernels_(KernelSet::get(gpu, weight.format_index)) {}

void Planner::for_each_candidate(int tokens, Operand operand,
                                 const std::function<void(Tiling, const Plan&)>& visit) const {
  for (size_t index = 0; index < kernels_.matrix_kernels().size(); ++index) {
    const Kernel& kernel = kernels_.matrix_kernels()[index];
    if (kernel.operand != operand || !suits(kernel, tokens)) continue;
    const bool is_mma = kernel.family == Family::Mma;
    for (Tiling tiling{.kernel = static_cast<int>(index)};
         tiling.splits <= (is_mma ? kMostMmaTeams : WgmmaSchedule::kMostSplits);
         tiling.splits += is_mma ? tiling.splits : 1) {
      if (const auto plan = Plan::make(kernels_, weight_, tokens, tiling)) visit(tiling, *plan);
    }
  }
}

Planner::Choice Planner::choose(int tokens, Operand operand) const {
  const int64_t question = int64_t{tokens} << 2 | static_cast<int64_t>(operand);
  const std::scoped_lock lock(mutex_);
  Choice& choice = remembered_.at(question % remembered_.size());
  if (choice.question == question) return choice;
  choice = {.question = question, .microseconds = std::numeric_limits<float>::infinity()};
  const auto keep_faster = [&](Tiling tiling, const Plan& plan) {
    const auto time = static_cast<float>(microseconds(tokens, plan));
    if (time < choice.microseconds) choice = {question, tiling, time};
  };
  for_each_candidate(tokens, operand, std::cref(keep_faster));  // A reference is stored in place.
  return choice;
}

Plan Planner::best(int tokens, Operand operand) const {
  return Plan::make(kernels_, weight_, tokens, choose(tokens, operand).tiling).value();
}

double Planner::least_microseconds(int tokens, Operand operand) const {
  return choose(tokens, operand).microseconds;
}

double Planner::microseconds(int tokens, const Plan& plan) const {
  return product_microseconds(gpu_, weight_, tokens, plan);
}

}  // namespace sprat::cuda
