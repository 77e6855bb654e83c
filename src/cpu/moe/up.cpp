// The way up. A wave of blocks takes three steps: gather their inputs, multiply by gate and up, and
// activate. Where there are blocks enough, each is a wave for one thread, and no thread waits or
// reads another's cache. Otherwise all threads share every step of larger waves.

#include <algorithm>
#include <atomic>

#include "cpu/moe/chunk.h"
#include "cpu/panel_queue.h"
#include "cpu/product.h"
#include "cpu/tasks.h"

namespace sprat::cpu {
namespace {

/// Sharing a wave's steps costs each route about 1 / this of its products. A thread that works
/// alone can finish a block late instead.
constexpr int64_t kRoutesPerSharingCost = 4;
/// Smaller waves keep their values in nearer caches, and larger ones wait at fewer barriers.
constexpr int64_t kWaveRoutesPerThread = 96;
/// Copying a prepared value costs this many times less than preparing it.
constexpr int64_t kCopiesPerInput = 4;
/// Activating a value that other threads wrote costs as much as preparing this many.
constexpr int64_t kInputsPerActivation = 4;

/// Where most routes are skipped, as in a hybrid layer, preparing the others is less work.
bool shares_tokens(const TokenChunk& chunk) {
  return chunk.weights.shares_tokens(chunk.methods.activations) && !chunk.options.weight_on_input &&
         std::ssize(chunk.sorted.routes) >= chunk.tokens.size();
}

Records token_records(const TokenChunk& chunk, const Method& method, int64_t token) {
  return place_records(method, 1, chunk.workspace.token_records.row(token));
}

/// Calls `body(rows, task)` over parts of [0, count), which hold `inputs` values to prepare in all.
template <class Body>
void run_rows(Executor& executor, int64_t threads, int64_t count, int64_t inputs, Body body) {
  const int64_t tasks = std::min({count, ceil_div(inputs, kLeastInputsPerThread), threads});
  if (tasks <= 1) return body(Range{0, count}, 0);
  executor.run(tasks, [&](int64_t task) { body(share_of(count, tasks, task), task); });
}

void prepare_tokens(const TokenChunk& chunk, const ConstMatrixView& x, int64_t threads) {
  const PackedWeight& weight = chunk.weights.common();
  const Method method = chunk.methods.of(weight);
  const int64_t count = chunk.tokens.size();
  run_rows(chunk.executor, std::min(threads, chunk.workspace.slots), count, count * x.columns,
           [&](Range tokens, int64_t task) {
             for (int64_t token = tokens.begin; token < tokens.end; ++token) {
               prepare_token(weight, method, {row_of(x, chunk.tokens.begin + token), x.dtype},
                             chunk.workspace.scratch.row(task), token_records(chunk, method, token),
                             0);
             }
           });
}

/// Adjacent blocks, whose routes take the slots from `first_slot` on.
class Wave {
 public:
  Wave(const TokenChunk& chunk, const ConstMatrixView& x, std::span<const Block> blocks,
       int64_t first_slot, int64_t threads)
      : chunk_(chunk),
        weights_(chunk.weights),
        workspace_(chunk.workspace),
        x_(x),
        blocks_(blocks),
        routes_{blocks.front().first, blocks.back().first + blocks.back().size},
        first_slot_(first_slot),
        threads_(threads) {}

  void run() const {
    gather();
    multiply();
    activate();
  }

 private:
  int64_t slot_of(const Block& block) const { return first_slot_ + block.first - routes_.begin; }

  InputSource source(const Block& block, Projection projection) const {
    const InputSource source =
        weights_.source(block.expert, projection, chunk_.methods.activations);
    return source == InputSource::Token && !shares_tokens(chunk_) ? InputSource::Route : source;
  }

  /// A block of one route reads its token's records where they are.
  bool reads_in_place(const Block& block, Projection projection) const {
    return block.size == 1 && source(block, projection) == InputSource::Token;
  }

  Records records_of(const Block& block, Projection projection, const Method& method) const {
    if (source(block, projection) == InputSource::Up) projection = Projection::Up;
    if (reads_in_place(block, projection)) {
      return token_records(chunk_, method, chunk_.sorted.routes[block.first].token);
    }
    const Strip& strip =
        projection == Projection::Up ? workspace_.up_records : workspace_.gate_records;
    return place_records(method, block.size, strip.row(slot_of(block)));
  }

  /// Calls `body(block, rows, scratch)` over parts of each block; `rows` count from its start.
  template <class Body>
  void run_blocks(int64_t inputs, Body body) const {
    run_rows(chunk_.executor, threads_, routes_.size(), inputs, [&](Range mine, int64_t task) {
      for (const Block& block : blocks_) {
        const Range rows = part_within(mine, block.first - routes_.begin, block.size);
        if (rows.size() > 0) body(block, rows, workspace_.scratch.row(first_slot_ + task));
      }
    });
  }

  /// The work of gathering one route's input, in inputs prepared.
  int64_t gather_cost(const Block& block, Projection projection) const {
    const InputSource from = source(block, projection);
    if (from == InputSource::Up || reads_in_place(block, projection)) return 0;
    return from == InputSource::Token ? ceil_div(x_.columns, kCopiesPerInput) : x_.columns;
  }

  /// Puts each block's inputs side by side, as a tile reads them.
  void gather() const {
    int64_t inputs = 0;
    for (const Projection projection : weights_.upward()) {
      for (const Block& block : blocks_) inputs += block.size * gather_cost(block, projection);
    }
    if (inputs == 0) return;
    run_blocks(inputs, [&](const Block& block, Range rows, std::byte* scratch) {
      for (const Projection projection : weights_.upward()) {
        if (gather_cost(block, projection) > 0) gather(block, projection, rows, scratch);
      }
    });
  }

  void gather(const Block& block, Projection projection, Range rows, std::byte* scratch) const {
    const PackedWeight& weight = weights_.at(block.expert, projection);
    const Method method = chunk_.methods.of(weight);
    const Records records = records_of(block, projection, method);
    const std::span<const Route> routes = chunk_.sorted.routes.subspan(block.first);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Route& route = routes[row];
      if (source(block, projection) == InputSource::Token) {
        if (row + 1 < rows.end) {
          prefetch_token(method, token_records(chunk_, method, routes[row + 1].token), 0);
        }
        copy_token(method, token_records(chunk_, method, route.token), records, row);
      } else {
        const InputRow input{row_of(x_, chunk_.tokens.begin + route.token), x_.dtype,
                             route.input_weight};
        prepare_token(weight, method, input, scratch, records, row);
      }
    }
  }

  /// A pass is up or gate for one block, in the order in which they lie in memory.
  void multiply() const {
    const std::span<const Projection> projections = weights_.upward();
    const int64_t count = std::ssize(projections);
    const auto weight_of = [&](int64_t pass) -> const PackedWeight& {
      return weights_.at(blocks_[pass / count].expert, projections[pass % count]);
    };
    const BlockCosts costs(blocks_);
    const int64_t panel_weights = kPanelRows * x_.columns;
    const PanelWork work{std::ssize(blocks_) * count, weights_.common().panels(),
                         panels_per_claim(costs.largest * panel_weights)};
    const int64_t products = costs.total * count * work.panels * panel_weights;
    const int64_t threads = std::min(products / kLeastProductsPerThread, threads_);
    share_panels(chunk_.executor, threads, work, [&](const Stretch& stretch) {
      multiply(blocks_[stretch.pass / count], projections[stretch.pass % count], stretch.panels,
               weight_of(stretch.next_pass).panel(stretch.next_panel));
    });
  }

  void multiply(const Block& block, Projection projection, Range panels,
                const std::byte* sequel) const {
    const PackedWeight& weight = weights_.at(block.expert, projection);
    const Method method = chunk_.methods.of(weight);
    const Records records = records_of(block, projection, method);
    const Strip& values = projection == Projection::Up ? workspace_.ups : workspace_.gates;
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const OutputTile out{.data = values.row(slot_of(block)) + panel * kPanelRows * sizeof(float),
                           .row_bytes = values.stride,
                           .tokens = block.size,
                           .columns = kPanelRows};
      multiply_panel(weight, method, panel, records, 0, out,
                     panel + 1 == panels.end ? sequel : nullptr);
    }
  }

  /// Turns the outputs of gate and up into the records of down.
  void activate() const {
    const int64_t columns = weights_.intermediate();
    const int64_t inputs = routes_.size() * columns * kInputsPerActivation;
    run_blocks(inputs, [&](const Block& block, Range rows, std::byte* scratch) {
      const PackedWeight& weight = weights_.at(block.expert, Projection::Down);
      const Method method = chunk_.methods.of(weight);
      const Records records =
          place_records(method, block.size, workspace_.down_records.row(block.first));
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        auto* ups = workspace_.ups.row<float>(slot_of(block) + row);
        const auto* gates = workspace_.gates.row<float>(slot_of(block) + row);
        prefetch_token(method, records, row);
        method.kernels->activate_row(chunk_.options.activation, gates, columns, ups);
        prepare_token(weight, method, {ups, DType::F32}, scratch, records, row);
      }
    });
  }

  const TokenChunk& chunk_;
  const ExpertWeights& weights_;
  const Workspace& workspace_;
  const ConstMatrixView& x_;
  std::span<const Block> blocks_;
  Range routes_;
  int64_t first_slot_;
  int64_t threads_;
};

void run_apart(const TokenChunk& chunk, const ConstMatrixView& x, int64_t threads) {
  const std::span<const Block> blocks = chunk.sorted.blocks;
  std::atomic<size_t> claimed = 0;
  chunk.executor.run(threads, [&](int64_t thread) {
    for (size_t index = claimed++; index < blocks.size(); index = claimed++) {
      Wave(chunk, x, blocks.subspan(index, 1), chunk.workspace.slots / threads * thread, 1).run();
    }
  });
}

void run_together(const TokenChunk& chunk, const ConstMatrixView& x, int64_t threads) {
  const int64_t most_routes = std::min(
      std::max<int64_t>(threads * kWaveRoutesPerThread, kMostBlockTokens), chunk.workspace.slots);
  const auto end_of = [](const Block& block) -> int64_t { return block.first + block.size; };
  for (std::span<const Block> rest = chunk.sorted.blocks; !rest.empty();) {
    const auto end = std::ranges::upper_bound(rest, rest.front().first + most_routes, {}, end_of);
    Wave(chunk, x, {rest.begin(), end}, 0, threads).run();
    rest = {end, rest.end()};
  }
}

}  // namespace

void project_up(const TokenChunk& chunk, const ConstMatrixView& x) {
  const auto& [routes, blocks] = chunk.sorted;
  const int64_t threads = chunk.executor.concurrency();
  if (shares_tokens(chunk)) prepare_tokens(chunk, x, threads);
  // A block's cost is at least its size. A whole block would read the weights of every node.
  const int64_t largest_each = threads * BlockCosts(blocks).largest;
  if (node_count(chunk.executor) == 1 &&
      largest_each <= std::min(std::ssize(routes) / kRoutesPerSharingCost, chunk.workspace.slots)) {
    run_apart(chunk, x, threads);
  } else {
    run_together(chunk, x, threads);
  }
}

}  // namespace sprat::cpu
