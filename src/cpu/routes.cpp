#include "cpu/routes.h"

#include <algorithm>
#include <numeric>

#include "core/convert.h"
#include "cpu/product.h"
#include "cpu/tasks.h"

namespace sprat::cpu {
namespace {

/// Reading a panel from memory takes about as long as multiplying it by this many tokens.
constexpr int32_t kLeastBlockCost = 4;

/// Calls `visit(slot, expert)` for each of a token's ids that names an expert.
template <class Visitor>
void for_each_id(const ConstMatrixView& ids, int64_t token, int64_t experts, Visitor visit) {
  const std::byte* row = row_of(ids, token);
  for (int64_t slot = 0; slot < ids.columns; ++slot) {
    const int64_t id = ids.dtype == DType::I32
                           ? load_unaligned<int32_t>(row + slot * sizeof(int32_t))
                           : load_unaligned<int64_t>(row + slot * sizeof(int64_t));
    if (id >= 0 && id < experts) visit(slot, static_cast<int32_t>(id));
  }
}

}  // namespace

std::span<const Route> sort_routes(const Routing& routing, Range tokens, int64_t experts,
                                   Route* routes, RouteEnds* ends) {
  std::array<int32_t, kMostExperts + 1> next;
  std::fill_n(next.begin(), experts + 1, 0);
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    for_each_id(routing.ids, token, experts,
                [&](int64_t /*slot*/, int32_t expert) { ++next[expert + 1]; });
  }
  std::partial_sum(next.begin(), next.begin() + experts + 1, next.begin());

  std::array<float, kMostRoutes> weights;
  for (int32_t token = 0; token < tokens.size(); ++token) {
    to_floats(row_of(routing.weights, tokens.begin + token), routing.weights.dtype,
              routing.weights.columns, weights.data());
    RouteEnds found{-1, -1};
    for_each_id(routing.ids, tokens.begin + token, experts, [&](int64_t slot, int32_t expert) {
      const int32_t at = next[expert]++;
      routes[at] = {token, expert, weights[slot]};
      found = {found.first < 0 ? at : std::min(found.first, at), std::max(found.last, at)};
    });
    ends[token] = found;
  }
  return {routes, static_cast<size_t>(next[experts])};
}

Wave::Wave(std::span<const Route> sorted, int64_t first, int64_t most_routes) : first_(first) {
  int32_t taken = 0;
  for (auto rest = sorted.subspan(first); !rest.empty(); rest = sorted.subspan(first + taken)) {
    const int32_t expert = rest.front().expert;
    const auto left = static_cast<int32_t>(
        std::ranges::upper_bound(rest, expert, {}, &Route::expert) - rest.begin());
    // An expert's blocks are about equal, and all but the last are whole tiles.
    const int32_t even = ceil_div(left, ceil_div(left, kMostBlockTokens));
    const int32_t size = std::min(left, round_up(even, kMostTileTokens));
    if (taken + size > most_routes) break;
    const int32_t cost = std::max(size, kLeastBlockCost);
    blocks_[block_count_++] = {expert, taken, size, cost, cost_};
    taken += size;
    cost_ += cost;
  }
  routes_ = sorted.subspan(first, taken);
}

}  // namespace sprat::cpu
