#include <algorithm>
#include <array>

#include "core/convert.h"
#include "core/token_router.h"
#include "cpu/backend.h"

namespace sprat::cpu {
namespace {

/// Enough work to be worth waking a thread for.
constexpr int64_t kLogitsPerTask = 2048;

struct OneThread {
  static constexpr int kLanes = 1;

  static int lane() { return 0; }
  static Rank highest(Rank rank) { return rank; }
  static int lowest(int index) { return index; }
  static float sum(float value) { return value; }
  static void sync() {}
};

}  // namespace

void route(const ConstMatrixView& logits, const RouterOptions& options, const MatrixView& ids,
           const MatrixView& weights, const RunContext& context) {
  const auto experts = static_cast<int>(logits.columns);
  const int64_t row_bytes = logits.row_stride * size_of(logits.dtype);
  const int64_t tokens_per_task = ceil_div(kLogitsPerTask, experts);
  context.executor->run(ceil_div(logits.rows, tokens_per_task), [&](int64_t task) {
    std::array<float, kMostExperts> row;
    std::array<Rank, kMostExperts> ranks;
    std::array<Rank, kMostExperts> group_ranks;
    std::array<int32_t, kMostRoutes> chosen;
    TokenRouter<OneThread> router(options, experts, static_cast<int>(ids.columns),
                                  {row.data(), ranks.data(), group_ranks.data(), chosen.data()});
    const int64_t end = std::min((task + 1) * tokens_per_task, logits.rows);
    for (int64_t token = task * tokens_per_task; token < end; ++token) {
      to_floats(static_cast<const std::byte*>(logits.data) + token * row_bytes, logits.dtype,
                experts, row.data());
      router.route(static_cast<int32_t*>(ids.data) + token * ids.row_stride,
                   static_cast<float*>(weights.data) + token * weights.row_stride);
    }
  });
}

}  // namespace sprat::cpu
