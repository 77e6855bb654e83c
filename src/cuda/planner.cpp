#include "cuda/planner.h"

#include <bit>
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
    for (Tiling tiling{.kernel = static_cast<uint16_t>(index)};
         tiling.splits <= (is_mma ? kMostMmaTeams : WgmmaSchedule::kMostSplits);
         tiling.splits += is_mma ? tiling.splits : 1) {
      if (const auto plan = Plan::make(kernels_, weight_, tokens, tiling)) visit(tiling, *plan);
    }
  }
}

Plan Planner::best(int tokens, Operand operand) const {
  const uint64_t question = static_cast<uint64_t>(tokens - 1) << 2 | static_cast<uint64_t>(operand);
  std::atomic<uint64_t>& slot = remembered_.at(question % remembered_.size());
  uint64_t answer = slot.load(std::memory_order_relaxed);
  if (answer == 0 || answer >> 32 != question) {
    double least = std::numeric_limits<double>::infinity();
    const auto keep_faster = [&](Tiling tiling, const Plan& plan) {
      const double time = microseconds(tokens, plan);
      if (time >= least) return;
      least = time;
      answer = question << 32 | std::bit_cast<uint32_t>(tiling);
    };
    for_each_candidate(tokens, operand, std::cref(keep_faster));  // A reference is stored in place.
    slot.store(answer, std::memory_order_relaxed);
  }
  const auto tiling = std::bit_cast<Tiling>(static_cast<uint32_t>(answer));
  return Plan::make(kernels_, weight_, tokens, tiling).value();
}

double Planner::microseconds(int tokens, const Plan& plan) const {
  return product_microseconds(gpu_, weight_, tokens, plan);
}

}  // namespace sprat::cuda
