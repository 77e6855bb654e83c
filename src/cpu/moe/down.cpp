// The way down. A thread owns some panels of the output for some tokens, and takes them through
// every block in turn. So no route's output is ever stored, and each sum has one order.

#include <algorithm>
#include <array>

#include "cpu/moe/chunk.h"
#include "cpu/product.h"
#include "cpu/tasks.h"

namespace sprat::cpu {
namespace {

/// How many parts to cut the tokens into. Each reads the weights again, so there are several only
/// if threads would have no panel, or if the parts still have enough to do meanwhile.
int64_t token_parts(const TokenChunk& chunk, int64_t panels, int64_t threads) {
  const int64_t average_block =
      std::ssize(chunk.sorted.routes) / std::max<int64_t>(std::ssize(chunk.sorted.blocks), 1);
  const int64_t balanced = std::min(ceil_div(kItemsPerThread * threads, panels),
                                    average_block / (kLeastBlockTiles * kMostTileTokens));
  return std::clamp<int64_t>(std::max(balanced, threads / panels), 1, chunk.tokens.size());
}

float* sums_of(const TokenChunk& chunk, int64_t panel, int64_t token) {
  return chunk.workspace.sums.row<float>(0) + (panel * chunk.tokens.size() + token) * kPanelRows;
}

/// The rows of a block that belong to `tokens`.
Range rows_of(const TokenChunk& chunk, const Block& block, Range tokens) {
  if (tokens.size() == chunk.tokens.size()) return {0, block.size};
  const auto routes = chunk.sorted.routes.subspan(block.first, block.size);
  const auto row_of_token = [&](int64_t token) {
    return std::ranges::lower_bound(routes, token, {}, &Route::token) - routes.begin();
  };
  return {row_of_token(tokens.begin), row_of_token(tokens.end)};
}

void add_blocks(const TokenChunk& chunk, Range panels, Range tokens) {
  const std::span<const Block> blocks = chunk.sorted.blocks;
  const auto has_rows = [&](const Block& block) {
    return rows_of(chunk, block, tokens).size() > 0;
  };
  const auto weight_of = [&](const Block& block) -> const PackedWeight& {
    return chunk.weights.at(block.expert, Projection::Down);
  };
  for (auto block = std::ranges::find_if(blocks, has_rows); block != blocks.end();) {
    const auto next = std::find_if(block + 1, blocks.end(), has_rows);
    const std::byte* sequel = next == blocks.end() ? nullptr : weight_of(*next).panel(panels.begin);
    const PackedWeight& weight = weight_of(*block);
    const Method method = chunk.methods.of(weight);
    const Records records =
        place_records(method, block->size, chunk.workspace.down_records.row(block->first));
    const Range rows = rows_of(chunk, *block, tokens);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const OutputTile out{.data = reinterpret_cast<std::byte*>(sums_of(chunk, panel, 0)),
                           .row_bytes = kPanelRows * sizeof(float),
                           .tokens = static_cast<int>(rows.size()),
                           .columns = kPanelRows,
                           .routes = &chunk.sorted.routes[block->first + rows.begin]};
      multiply_panel(weight, method, panel, records, rows.begin, out,
                     panel + 1 == panels.end ? sequel : nullptr);
    }
    block = next;
  }
}

void write_outputs(const TokenChunk& chunk, int64_t panel, Range tokens, const MatrixView& y) {
  std::array<float, kPanelRows> ones{};
  ones.fill(1);
  const int64_t column = panel * kPanelRows;
  const OutputTile out{
      .data = row_of(y, chunk.tokens.begin + tokens.begin) + column * size_of(y.dtype),
      .dtype = y.dtype,
      .row_bytes = y.row_stride * size_of(y.dtype),
      .tokens = static_cast<int>(tokens.size()),
      .columns = static_cast<int>(std::min<int64_t>(kPanelRows, y.columns - column))};
  chunk.methods.kernels.store(sums_of(chunk, panel, tokens.begin), 1, ones.data(), nullptr, out);
}

void compute_outputs(const TokenChunk& chunk, Range panels, Range tokens, const MatrixView& y) {
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    std::fill_n(sums_of(chunk, panel, tokens.begin), tokens.size() * kPanelRows, 0.0F);
  }
  add_blocks(chunk, panels, tokens);
  for (int64_t panel = panels.begin; panel < panels.end; ++panel)
    write_outputs(chunk, panel, tokens, y);
}

}  // namespace

void project_down(const TokenChunk& chunk, const MatrixView& y) {
  const int64_t panels = ceil_div(y.columns, kPanelRows);
  const int64_t products =
      std::ssize(chunk.sorted.routes) * y.columns * chunk.weights.intermediate();
  const int64_t threads =
      std::clamp<int64_t>(products / kLeastProductsPerThread, 1, chunk.executor.concurrency());
  const int64_t parts = token_parts(chunk, panels, threads);
  const int64_t items = parts * panels;
  run_shrinking(chunk.executor, std::min(threads, items), items, 1, [&](Range claim) {
    for (int64_t part = claim.begin / panels; part * panels < claim.end; ++part) {
      compute_outputs(chunk, part_within(claim, part * panels, panels),
                      share_of(chunk.tokens.size(), parts, part), y);
    }
  });
}

}  // namespace sprat::cpu
