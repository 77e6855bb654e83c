// The schedule of a mixture-of-experts layer. A chunk's routes are sorted by expert and cut into
// waves, and all threads take each wave through five steps: gather, multiply by gate and up,
// activate, multiply by down, and combine.

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/expert_weights.h"
#include "cpu/product.h"
#include "cpu/routes.h"
#include "cpu/tasks.h"

namespace sprat::cpu {
namespace {

/// Each chunk of a long prompt reads the weights again, so it has about this many tokens for each
/// expert, within bounds.
constexpr int64_t kChunkTokensPerExpert = 128;
constexpr int64_t kLeastChunkTokens = 512;
constexpr int64_t kMostChunkTokens = 8192;
/// Smaller waves keep their values in nearer caches, and larger ones wait at fewer barriers.
constexpr int64_t kWaveRoutesPerThread = 96;
/// Copying or adding a value costs this many times less than preparing it.
constexpr int64_t kCopiesPerInput = 4;

int64_t chunk_tokens(int64_t experts, int64_t top_k) {
  return std::clamp(kChunkTokensPerExpert * experts / top_k, kLeastChunkTokens, kMostChunkTokens);
}

/// Room for whole panels, and a line more so that rows fall in different sets of a cache.
int64_t row_floats(int64_t columns) {
  return round_up(columns, kPanelRows) + kCacheLine / int64_t{sizeof(float)};
}

/// What one token or route takes in each part of the workspace, whatever the call.
struct Strides {
  Strides(const KernelSet& kernels, const ExpertWeights& weights)
      : hidden_floats(row_floats(weights.hidden())),
        intermediate_floats(row_floats(weights.intermediate())) {
    for (const PackedWeight& weight : weights.all()) {
      // No records are larger than those of one fp32 token that is not rounded.
      const Method widest = choose_method(kernels, weight, Activations::Wide, 1, DType::F32);
      records = std::max(records, records_bytes(widest, 1));
      scratch = std::max(scratch, scratch_bytes(weight));
    }
  }

  int64_t hidden_floats;
  int64_t intermediate_floats;
  int64_t records = 0;
  int64_t scratch = 0;
};

/// Where the parts of the workspace start, in bytes.
struct Workspace {
  Workspace(const Strides& strides, int64_t tokens, int64_t top_k)
      : wave_routes(std::min<int64_t>(tokens * top_k, kMostWaveRoutes)) {
    const auto take = [&](int64_t count, int64_t each) {
      return std::exchange(bytes, bytes + round_up(count * each, kCacheLine));
    };
    routes = take(tokens * top_k, sizeof(Route));
    ends = take(tokens, sizeof(RouteEnds));
    token_records = take(tokens, strides.records);
    sums = take(tokens * strides.hidden_floats, sizeof(float));
    scratch = take(std::min(wave_routes, kMostPrepareTasks), strides.scratch);
    records = take(wave_routes, strides.records);
    gate_records = take(wave_routes, strides.records);
    values = take(wave_routes * std::max(strides.hidden_floats, 2 * strides.intermediate_floats),
                  sizeof(float));
  }

  int64_t wave_routes;
  int64_t bytes = 0;
  // For the whole chunk.
  int64_t routes;
  int64_t ends;
  int64_t token_records;
  int64_t sums;  ///< Of the routes so far.
  int64_t scratch;
  // For one wave. The down projection takes the places of the other two.
  int64_t records;
  int64_t gate_records;
  int64_t values;
};

/// What holds for every call of a layer.
struct Layer {
  Layer(std::span<const Expert> experts, const MoeOptions& options, const PackContext& context)
      : kernels(choose_kernels()),
        options(options),
        weights(experts, context),
        strides(kernels, weights) {}

  const KernelSet& kernels;
  MoeOptions options;
  ExpertWeights weights;
  Strides strides;
};

/// How a call multiplies. It follows the average expert and not the routing, so no token's result
/// depends on where the others go.
struct Methods {
  Methods(const Layer& layer, int64_t tokens, int64_t top_k, DType dtype)
      : kernels(layer.kernels),
        expert_tokens(ceil_div(tokens * top_k, layer.weights.count())),
        activations(layer.weights.choose_activations(layer.options.activations, expert_tokens)),
        dtype(dtype) {}

  Method of(const PackedWeight& weight) const {
    return choose_method(kernels, weight, choose_activations(weight, activations, expert_tokens),
                         expert_tokens, dtype);
  }

  const KernelSet& kernels;
  int64_t expert_tokens;
  Activations activations;
  DType dtype;
};

/// Calls `body(range)` over parts of [0, total). Each thread claims a share of what is left, so the
/// first parts are long streams, and the last, of `least`, let all threads finish together.
template <class Body>
void run_shrinking(Executor& executor, int64_t threads, int64_t total, int64_t least, Body body) {
  if (threads <= 1) return body(Range{0, total});
  std::atomic<int64_t> claimed = 0;
  executor.run(threads, [&](int64_t /*thread*/) {
    for (int64_t begin = claimed.load(); begin < total;) {
      const int64_t end = std::min(begin + std::max((total - begin) / (2 * threads), least), total);
      if (!claimed.compare_exchange_weak(begin, end)) continue;
      body(Range{begin, end});
      begin = claimed.load();
    }
  });
}

/// One chunk of one call.
class ChunkRun {
 public:
  ChunkRun(const Layer& layer, const Methods& methods, const ConstMatrixView& x,
           const Routing& routing, const MatrixView& y, Range tokens, const RunContext& context)
      : layer_(layer),
        weights_(layer.weights),
        strides_(layer.strides),
        methods_(methods),
        x_(x),
        y_(y),
        tokens_(tokens),
        executor_(*context.executor),
        threads_(executor_.concurrency()),
        memory_(context.workspace.data()),
        parts_(layer.strides, tokens.size(), routing.ids.columns),
        ends_(part<RouteEnds>(parts_.ends)),
        routes_(sort_routes(routing, tokens, weights_.count(), part<Route>(parts_.routes), ends_)),
        shares_tokens_(weights_.shares_tokens(methods.activations) &&
                       !layer.options.weight_on_input) {}

  void run() const {
    for (int64_t token = 0; token < tokens_.size(); ++token) {
      if (ends_[token].first < 0) std::memset(output(token), 0, y_.columns * size_of(y_.dtype));
    }
    if (shares_tokens_) prepare_tokens();
    const int64_t most_routes =
        std::clamp<int64_t>(threads_ * kWaveRoutesPerThread, kMostBlockTokens, kMostWaveRoutes);
    constexpr std::array kInward = {Projection::Up, Projection::Gate};
    constexpr std::array kOutward = {Projection::Down};
    for (int64_t first = 0; first < std::ssize(routes_);) {
      const Wave wave(routes_, first, most_routes);
      gather(wave);
      multiply(wave, std::span(kInward).first(weights_.is_gated() ? 2 : 1));
      activate(wave);
      multiply(wave, kOutward);
      combine(wave);
      first += std::ssize(wave.routes());
    }
  }

 private:
  template <class T = std::byte>
  T* part(int64_t offset) const {
    return reinterpret_cast<T*>(memory_ + offset);
  }

  const std::byte* input(int64_t token) const { return row_of(x_, tokens_.begin + token); }
  std::byte* output(int64_t token) const { return row_of(y_, tokens_.begin + token); }

  /// Floats from one route's outputs of a projection to the next route's.
  int64_t values_stride(Projection projection) const {
    return projection == Projection::Down ? strides_.hidden_floats : strides_.intermediate_floats;
  }

  float* values(const Wave& wave, Projection projection, int64_t route) const {
    const int64_t row = route + (projection == Projection::Gate ? std::ssize(wave.routes()) : 0);
    return part<float>(parts_.values) + row * values_stride(projection);
  }

  InputSource source(const Block& block, Projection projection) const {
    const InputSource source = weights_.source(block.expert, projection, methods_.activations);
    return source == InputSource::Token && !shares_tokens_ ? InputSource::Route : source;
  }

  /// A block of one route reads its token's records where they are.
  bool reads_in_place(const Block& block, Projection projection) const {
    return block.size == 1 && source(block, projection) == InputSource::Token;
  }

  Records token_records(const Method& method, int64_t token) const {
    return place_records(method, 1, part(parts_.token_records + token * strides_.records));
  }

  Records block_records(const Wave& wave, const Block& block, Projection projection,
                        const Method& method) const {
    if (source(block, projection) == InputSource::Up) projection = Projection::Up;
    if (reads_in_place(block, projection)) {
      return token_records(method, wave.routes()[block.first].token);
    }
    const int64_t start = projection == Projection::Gate ? parts_.gate_records : parts_.records;
    return place_records(method, block.size, part(start + block.first * strides_.records));
  }

  /// Calls `body(rows, scratch)` over parts of [0, count), which hold `inputs` values in all.
  template <class Body>
  void run_rows(int64_t count, int64_t inputs, Body body) const {
    const int64_t worthwhile = ceil_div(inputs, kLeastInputsPerThread);
    const int64_t tasks = std::min({count, worthwhile, kMostPrepareTasks, threads_});
    executor_.run(tasks, [&](int64_t task) {
      body(share_of(count, tasks, task), part(parts_.scratch + task * strides_.scratch));
    });
  }

  /// Calls `body(block, rows, scratch)` over parts of each block; `rows` count from its start.
  template <class Body>
  void run_blocks(const Wave& wave, int64_t inputs, Body body) const {
    run_rows(std::ssize(wave.routes()), inputs, [&](Range routes, std::byte* scratch) {
      for (const Block& block : wave.blocks()) {
        const Range rows{std::max<int64_t>(routes.begin - block.first, 0),
                         std::min<int64_t>(routes.end - block.first, block.size)};
        if (rows.size() > 0) body(block, rows, scratch);
      }
    });
  }

  void prepare_tokens() const {
    const PackedWeight& weight = weights_.common();
    const Method method = methods_.of(weight);
    run_rows(tokens_.size(), tokens_.size() * x_.columns, [&](Range tokens, std::byte* scratch) {
      for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        if (ends_[token].first < 0) continue;
        prepare_token(weight, method, {input(token), x_.dtype}, scratch,
                      token_records(method, token), 0);
      }
    });
  }

  /// The work of gathering a route's input for a projection, in inputs prepared.
  int64_t gather_cost(const Block& block, Projection projection) const {
    if (projection == Projection::Gate && !weights_.is_gated()) return 0;
    const InputSource from = source(block, projection);
    if (from == InputSource::Up || reads_in_place(block, projection)) return 0;
    return from == InputSource::Token ? ceil_div(x_.columns, kCopiesPerInput) : x_.columns;
  }

  /// Puts each block's inputs side by side, as a tile reads them.
  void gather(const Wave& wave) const {
    int64_t inputs = 0;
    for (const Block& block : wave.blocks()) {
      inputs +=
          block.size * (gather_cost(block, Projection::Up) + gather_cost(block, Projection::Gate));
    }
    run_blocks(wave, inputs, [&](const Block& block, Range rows, std::byte* scratch) {
      for (const Projection projection : {Projection::Up, Projection::Gate}) {
        if (gather_cost(block, projection) == 0) continue;
        const PackedWeight& weight = weights_.at(block.expert, projection);
        const Method method = methods_.of(weight);
        const Records records = block_records(wave, block, projection, method);
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          const Route& route = wave.routes()[block.first + row];
          if (source(block, projection) == InputSource::Token) {
            copy_token(method, token_records(method, route.token), records, row);
            continue;
          }
          const float factor = layer_.options.weight_on_input ? route.weight : 1;
          prepare_token(weight, method, {input(route.token), x_.dtype, factor}, scratch, records,
                        row);
        }
      }
    });
  }

  /// An item of work is one panel of one projection for one block. Items lie end to end on a line,
  /// each as long as its cost, and belong to the thread that claims their start.
  void multiply(const Wave& wave, std::span<const Projection> projections) const {
    const PackedWeight& shape = weights_.at(0, projections.front());
    const int64_t panels = shape.panels();
    const int64_t items = panels * std::ssize(projections);
    const int64_t products = std::ssize(wave.routes()) * items * kPanelRows * shape.input_columns;
    const int64_t blocks = std::ssize(wave.blocks());
    const int64_t threads =
        std::min({products / kLeastProductsPerThread, blocks * items, threads_});
    const auto start_of = [&](const Block& block) { return block.cost_ahead * items; };
    run_shrinking(executor_, threads, wave.cost() * items, wave.cost() / blocks, [&](Range claim) {
      auto block = std::ranges::upper_bound(wave.blocks(), claim.begin, {}, start_of) - 1;
      for (; block != wave.blocks().end() && start_of(*block) < claim.end; ++block) {
        const auto item_at = [&](int64_t point) {
          return ceil_div(std::max<int64_t>(point - start_of(*block), 0), block->cost);
        };
        Range mine{item_at(claim.begin), item_at(claim.end)};
        for (const Projection projection : projections) {
          multiply_block(wave, *block, projection,
                         {std::max<int64_t>(mine.begin, 0), std::min(mine.end, panels)});
          mine = {mine.begin - panels, mine.end - panels};
        }
      }
    });
  }

  void multiply_block(const Wave& wave, const Block& block, Projection projection,
                      Range panels) const {
    if (panels.size() <= 0) return;
    const PackedWeight& weight = weights_.at(block.expert, projection);
    const Method method = methods_.of(weight);
    const Records records = block_records(wave, block, projection, method);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      float* first = values(wave, projection, block.first) + panel * kPanelRows;
      multiply_panel(weight, method, panel, records, 0,
                     {.data = reinterpret_cast<std::byte*>(first),
                      .row_bytes = values_stride(projection) * int64_t{sizeof(float)},
                      .tokens = block.size,
                      .columns = kPanelRows});
    }
  }

  /// Turns the outputs of gate and up into the records of down.
  void activate(const Wave& wave) const {
    const int64_t columns = weights_.intermediate();
    const int64_t inputs = std::ssize(wave.routes()) * columns;
    run_blocks(wave, inputs, [&](const Block& block, Range rows, std::byte* scratch) {
      const PackedWeight& weight = weights_.at(block.expert, Projection::Down);
      const Method method = methods_.of(weight);
      const Records records = block_records(wave, block, Projection::Down, method);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        float* ups = values(wave, Projection::Up, block.first + row);
        const float* gates = values(wave, Projection::Gate, block.first + row);
        layer_.kernels.activate_row(layer_.options.activation, gates, columns, ups);
        prepare_token(weight, method, {ups, DType::F32}, scratch, records, row);
      }
    });
  }

  /// Adds each route to its token, in the sorted order. A task owns some columns of every token.
  void combine(const Wave& wave) const {
    const int64_t panels = ceil_div(y_.columns, kPanelRows);
    const int64_t inputs = std::ssize(wave.routes()) * y_.columns / kCopiesPerInput;
    const int64_t tasks = std::min({panels, ceil_div(inputs + 1, kLeastInputsPerThread), threads_});
    executor_.run(tasks, [&](int64_t task) {
      const Range mine = share_of(panels, tasks, task);
      const int64_t column = mine.begin * kPanelRows;
      const int64_t columns = std::min(mine.end * kPanelRows, y_.columns) - column;
      for (int64_t index = 0; index < std::ssize(wave.routes()); ++index) {
        const Route& route = wave.routes()[index];
        const bool is_first = wave.first() + index == ends_[route.token].first;
        const bool is_last = wave.first() + index == ends_[route.token].last;
        float* sums = part<float>(parts_.sums) + route.token * strides_.hidden_floats + column;
        void* out = sums;
        if (is_last) out = output(route.token) + column * size_of(y_.dtype);
        layer_.kernels.add_weighted(is_first ? nullptr : sums,
                                    layer_.options.weight_on_input ? 1 : route.weight,
                                    values(wave, Projection::Down, index) + column, columns,
                                    is_last ? y_.dtype : DType::F32, out);
      }
    });
  }

  const Layer& layer_;
  const ExpertWeights& weights_;
  const Strides& strides_;
  const Methods& methods_;
  const ConstMatrixView& x_;
  const MatrixView& y_;
  Range tokens_;
  Executor& executor_;
  int64_t threads_;
  std::byte* memory_;
  Workspace parts_;
  RouteEnds* ends_;
  std::span<const Route> routes_;
  bool shares_tokens_;
};

class CpuExperts final : public PackedExperts {
 public:
  CpuExperts(std::span<const Expert> experts, const MoeOptions& options, const PackContext& context)
      : layer_(experts, options, context) {}

  size_t nbytes() const override {
    size_t bytes = 0;
    for (const PackedWeight& weight : layer_.weights.all()) bytes += weight.nbytes;
    return bytes;
  }

  size_t workspace_bytes(int64_t tokens, int64_t top_k) const override {
    const int64_t most = chunk_tokens(layer_.weights.count(), top_k);
    return Workspace(layer_.strides, std::min(tokens, most), top_k).bytes;
  }

  MoeLaunch launch(int64_t tokens, int64_t top_k, DType dtype) const override {
    const Methods methods(layer_, tokens, top_k, dtype);
    MoeLaunch launch{methods.activations, layer_.kernels.name};
    const char* separator = " ";
    for (const PackedWeight& weight : layer_.weights.all()) {
      const std::string product = describe_product(weight, methods.of(weight));
      if (launch.kernel.find(product) != std::string::npos) continue;
      launch.kernel += std::exchange(separator, ", ") + product;
    }
    return launch;
  }

  void forward(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
               const RunContext& context) const override {
    const int64_t top_k = routing.ids.columns;
    const Methods methods(layer_, x.rows, top_k, x.dtype);
    const int64_t chunks = ceil_div(x.rows, chunk_tokens(layer_.weights.count(), top_k));
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      ChunkRun(layer_, methods, x, routing, y, share_of(x.rows, chunks, chunk), context).run();
    }
  }

 private:
  Layer layer_;
};

}  // namespace

std::unique_ptr<PackedExperts> pack_experts(std::span<const Expert> experts,
                                            const MoeOptions& options, const PackContext& context) {
  return std::make_unique<CpuExperts>(experts, options, context);
}

}  // namespace sprat::cpu
