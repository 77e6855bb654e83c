// The way down. With many routes, a thread owns some panels of the output for some tokens, and
// takes them through every block in turn, so no route's output is stored. With few, that would be
// too coarse to keep all threads busy: they share the panels of all blocks, and then sum the
// outputs. Both add a token's routes in their sorted order.

#include <algorithm>
#include <array>

#include "cpu/moe/chunk.h"
#include "cpu/panel_queue.h"
#include "cpu/product.h"
#include "cpu/tasks.h"

namespace sprat::cpu {
namespace {

constexpr std::array<float, kPanelRows> kOnes = [] {
  std::array<float, kPanelRows> ones{};
  ones.fill(1);
  return ones;
}();

const PackedWeight& weight_of(const TokenChunk& chunk, const Block& block) {
  return chunk.weights.at(block.expert, Projection::Down);
}

Records records_of(const TokenChunk& chunk, const Block& block, const Method& method) {
  return place_records(method, block.size, chunk.workspace.down_records.row(block.first));
}

/// How many parts to cut the tokens into. Each reads the weights again, so there are several only
/// if threads would have no panel, or unequal shares while parts still have enough to do meanwhile.
int64_t token_parts(const TokenChunk& chunk, int64_t panels, int64_t threads) {
  if (panels % threads == 0) return 1;
  const int64_t average_block =
      std::ssize(chunk.sorted.routes) / std::max<int64_t>(std::ssize(chunk.sorted.blocks), 1);
  const int64_t balanced = std::min(ceil_div(kItemsPerThread * threads, panels),
                                    average_block / (kLeastBlockTiles * kMostTileTokens));
  return std::clamp<int64_t>(std::max(balanced, threads / panels), 1, chunk.tokens.size());
}

float* sums_of(const TokenChunk& chunk, int64_t panel, int64_t token) {
  return chunk.workspace.sums.row<float>(0) + (panel * chunk.tokens.size() + token) * kPanelRows;
}

OutputTile onto_sums(const TokenChunk& chunk, int64_t panel, std::span<const Route> routes) {
  return {.data = reinterpret_cast<std::byte*>(sums_of(chunk, panel, 0)),
          .row_bytes = kPanelRows * sizeof(float),
          .tokens = static_cast<int>(routes.size()),
          .columns = kPanelRows,
          .routes = routes.data()};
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
  for (auto block = std::ranges::find_if(blocks, has_rows); block != blocks.end();) {
    const auto next = std::find_if(block + 1, blocks.end(), has_rows);
    const std::byte* sequel =
        next == blocks.end() ? nullptr : weight_of(chunk, *next).panel(panels.begin);
    const PackedWeight& weight = weight_of(chunk, *block);
    const Method method = chunk.methods.of(weight);
    const Records records = records_of(chunk, *block, method);
    const Range rows = rows_of(chunk, *block, tokens);
    const auto routes = chunk.sorted.routes.subspan(block->first + rows.begin, rows.size());
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const OutputTile out = onto_sums(chunk, panel, routes);
      multiply_panel(weight, method, panel, records, rows.begin, out,
                     panel + 1 == panels.end ? sequel : nullptr);
    }
    block = next;
  }
}

void write_outputs(const TokenChunk& chunk, int64_t panel, Range tokens, const MatrixView& y) {
  const int64_t column = panel * kPanelRows;
  const OutputTile out{
      .data = row_of(y, chunk.tokens.begin + tokens.begin) + column * size_of(y.dtype),
      .dtype = y.dtype,
      .row_bytes = y.row_stride * size_of(y.dtype),
      .tokens = static_cast<int>(tokens.size()),
      .columns = static_cast<int>(std::min<int64_t>(kPanelRows, y.columns - column))};
  chunk.methods.kernels.store(sums_of(chunk, panel, tokens.begin), 1, kOnes.data(), nullptr, out);
}

void clear_sums(const TokenChunk& chunk, int64_t panel, Range tokens) {
  std::fill_n(sums_of(chunk, panel, tokens.begin), tokens.size() * kPanelRows, 0.0F);
}

/// A pass is a part of the tokens. Each claim reads the records of all blocks, which outweigh a
/// panel's weights, so a thread claims most of its lane at once.
void sum_in_place(const TokenChunk& chunk, int64_t panels, int64_t threads, const MatrixView& y) {
  const int64_t parts = token_parts(chunk, panels, threads);
  const PanelWork work{
      .passes = parts, .panels = panels, .most_claimed = panels, .left_divisor = 4};
  share_panels(chunk.executor, threads, work, [&](const Stretch& stretch) {
    const auto [begin, end] = stretch.panels;
    const Range tokens = share_of(chunk.tokens.size(), parts, stretch.pass);
    for (int64_t panel = begin; panel < end; ++panel) clear_sums(chunk, panel, tokens);
    add_blocks(chunk, stretch.panels, tokens);
    for (int64_t panel = begin; panel < end; ++panel) write_outputs(chunk, panel, tokens, y);
  });
}

float* stored_output(const TokenChunk& chunk, int64_t panel, int64_t route) {
  return chunk.workspace.outputs.row<float>(0) +
         (panel * std::ssize(chunk.sorted.routes) + route) * kPanelRows;
}

/// A pass is a block.
void store_routes(const TokenChunk& chunk, const PanelWork& work, int64_t threads) {
  const std::span<const Block> blocks = chunk.sorted.blocks;
  share_panels(chunk.executor, threads, work, [&](const Stretch& stretch) {
    const Block& block = blocks[stretch.pass];
    const PackedWeight& weight = weight_of(chunk, block);
    const Method method = chunk.methods.of(weight);
    const Records records = records_of(chunk, block, method);
    const std::byte* sequel = weight_of(chunk, blocks[stretch.next_pass]).panel(stretch.next_panel);
    for (int64_t panel = stretch.panels.begin; panel < stretch.panels.end; ++panel) {
      const OutputTile out{
          .data = reinterpret_cast<std::byte*>(stored_output(chunk, panel, block.first)),
          .row_bytes = kPanelRows * sizeof(float),
          .tokens = block.size,
          .columns = kPanelRows};
      multiply_panel(weight, method, panel, records, 0, out,
                     panel + 1 == stretch.panels.end ? sequel : nullptr);
    }
  });
}

void sum_stored_routes(const TokenChunk& chunk, int64_t panels, int64_t threads,
                       const MatrixView& y) {
  const std::span<const Route> routes = chunk.sorted.routes;
  const Range tokens{0, chunk.tokens.size()};
  const int64_t values = (std::ssize(routes) + tokens.size()) * y.columns;
  const int64_t tasks = std::min({ceil_div(values, kLeastInputsPerThread), panels, threads});
  chunk.executor.run(tasks, [&](int64_t task) {
    const Range mine = share_of(panels, tasks, task);
    for (int64_t panel = mine.begin; panel < mine.end; ++panel) {
      clear_sums(chunk, panel, tokens);
      chunk.methods.kernels.store(stored_output(chunk, panel, 0), 1, kOnes.data(), nullptr,
                                  onto_sums(chunk, panel, routes));
      write_outputs(chunk, panel, tokens, y);
    }
  });
}

}  // namespace

void project_down(const TokenChunk& chunk, const MatrixView& y) {
  const auto& [routes, blocks] = chunk.sorted;
  const BlockCosts costs(blocks);
  const int64_t panels = ceil_div(y.columns, kPanelRows);
  const int64_t panel_weights = kPanelRows * chunk.weights.intermediate();
  const int64_t threads =
      std::clamp<int64_t>(costs.total * panels * panel_weights / kLeastProductsPerThread, 1,
                          chunk.executor.concurrency());
  if (threads == 1 || std::ssize(routes) > kMostStoredRoutes) {
    return sum_in_place(chunk, panels, threads, y);
  }
  const int64_t most_claimed = panels_per_claim(costs.largest * panel_weights);
  store_routes(chunk, {std::ssize(blocks), panels, most_claimed}, threads);
  sum_stored_routes(chunk, panels, threads, y);
}

}  // namespace sprat::cpu
