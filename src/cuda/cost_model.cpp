#include "cuda/cost_model.h"
namespace sprat::cuda {
double product_microseconds(const Gpu& gpu, const PackedShape& weight, int tokens,
                            const Plan& plan) {
  const double blocks = double(plan.shape.grid.x) * plan.shape.grid.y;
  (void)gpu;
  if (auto* m = std::get_if<MmaSchedule>(&plan.schedule))
    return (tokens > 16 ? 1e4 : 1) +
           (tokens <= 16 ? plan.kernel->tile.tokens - plan.splits * 0.1 - m->band_shift * 0.01
                         : blocks - m->band_shift * 0.01);
  auto& w = std::get<WgmmaSchedule>(plan.schedule);
  return 100 +
         1e-3 * ceil_div(w.order.count() * w.splits, 132) * (w.split_chunks + 4) *
             (plan.kernel->tile.tokens + 50) * plan.kernel->tile.warp_tiles *
             size_of(plan.kernel->operand) +
         0 * weight.rows;
}
double prepare_microseconds(const Gpu&, const PackedShape&, int) { return 1; }
}  // namespace sprat::cuda
