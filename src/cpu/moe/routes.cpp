#include "cpu/moe/routes.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/convert.h"
#include "cpu/product.h"
#include "cpu/tasks.h"

namespace sprat::cpu {
namespace {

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

/// Appends an expert's blocks. They are about equal, and all but the last are whole tiles.
Block* cut_blocks(int32_t expert, int32_t count, Block& last, Block* blocks) {
  while (count > 0) {
    const int32_t even = ceil_div(count, ceil_div(count, kMostBlockTokens));
    const int32_t size = std::min(count, round_up(even, kMostTileTokens));
    last = {expert, last.first + last.size, size};
    *blocks++ = last;
    count -= size;
  }
  return blocks;
}

}  // namespace

BlockCosts::BlockCosts(std::span<const Block> blocks) {
  for (const Block& block : blocks) {
    total += pass_cost(block.size);
    largest = std::max(largest, pass_cost(block.size));
  }
}

SortedRoutes sort_routes(const Routing& routing, Range tokens, int64_t experts,
                         bool weight_on_input, Route* routes, Block* blocks) {
  // First how many routes each expert has, and then where its next one goes.
  std::array<int32_t, kMostExperts> cursors;
  std::fill_n(cursors.begin(), experts, 0);
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    for_each_id(routing.ids, token, experts,
                [&](int64_t /*slot*/, int32_t expert) { ++cursors[expert]; });
  }
  Block last{};
  Block* blocks_end = blocks;
  for (int32_t expert = 0; expert < experts; ++expert) {
    const int32_t count = std::exchange(cursors[expert], last.first + last.size);
    blocks_end = cut_blocks(expert, count, last, blocks_end);
  }

  std::array<float, kMostRoutes> weights;
  for (int32_t token = 0; token < tokens.size(); ++token) {
    to_floats(row_of(routing.weights, tokens.begin + token), routing.weights.dtype,
              routing.weights.columns, weights.data());
    for_each_id(routing.ids, tokens.begin + token, experts, [&](int64_t slot, int32_t expert) {
      routes[cursors[expert]++] =
          weight_on_input ? Route{token, weights[slot], 1} : Route{token, 1, weights[slot]};
    });
  }
  return {{routes, routes + last.first + last.size}, {blocks, blocks_end}};
}

}  // namespace sprat::cpu
