#include "cuda/gpu_experts.h"

#include <algorithm>
#include <limits>

#include "core/activate.h"
#include "core/text.h"
#include "cuda/backend.h"
#include "cuda/cost_model.h"
#include "cuda/expert_images.h"
#include "cuda/stacking.h"

namespace sprat::cuda {
namespace {

/// A chunk should give each expert a full tile, since every chunk reads the weights again.
constexpr int kChunkRoutesPerExpert = 256;
constexpr int kLeastChunkRoutes = 16384;
constexpr int kMostChunkRoutes = 65536;
constexpr size_t kMostChunkBytes = size_t{1} << 30;
/// Unsorted routes are a dimension of the grid, and more of them never pay.
constexpr int kMostUnsortedRoutes = 256;
constexpr int kNarrowestSortedGroup = kGroupings[1].most_slots;
constexpr size_t kSectionAlignment = 256;

}  // namespace

template <class Visitor>
void GpuExperts::for_each_stack(Visitor visit) const {
  for (const Projection* projection : {&gate_, &up_, &down_}) {
    for (const auto& stack : *projection) visit(*stack, projection != &down_);
  }
}

/// Where a chunk's buffers lie, whatever its grouping. The prepare stage's results come first.
struct GpuExperts::Workspace {
  Workspace(const GpuExperts& layer, int slots)
      : hidden_stride(round_up(layer.hidden_, kThreadColumns)),
        intermediate_stride(round_up(layer.intermediate_, kThreadColumns)) {
    layer.for_each_stack([&](const Stack& stack, bool /*takes_tokens*/) {
      bytes = std::max(bytes, stack.workspace_bytes(slots));
    });
    const auto append = [&](size_t size) {
      bytes = round_up(bytes, kSectionAlignment) + size;
      return bytes - size;
    };
    const int64_t first_stride = layer.always_activates_in_product() ? 0 : 2 * intermediate_stride;
    products = append(sizeof(uint16_t) * slots * std::max(first_stride, hidden_stride));
    activated = append(sizeof(uint16_t) * slots * intermediate_stride);
    route_slots = append(sizeof(int32_t) * slots);
    slot_tokens = append(sizeof(int32_t) * slots);
    list = append(sizeof(Group) *
                  (slots / kNarrowestSortedGroup + std::min(slots, layer.experts_) + 1));
  }

  int64_t hidden_stride;
  int64_t intermediate_stride;
  size_t bytes = 0;
  size_t products;  ///< Of gate and up, and later of down.
  size_t activated;
  size_t route_slots;
  size_t slot_tokens;
  size_t list;
};

/// Queues the launches of one chunk of tokens.
class GpuExperts::Chunk {
 public:
  Chunk(const GpuExperts& layer, const GroupList& list, const Batch& batch, const Routing& routing,
        const RunContext& context)
      : layer_(layer),
        list_(list),
        batch_(batch),
        context_(context),
        tokens_(static_cast<int>(routing.ids.rows)),
        routes_(routes_of(routing, batch.experts, batch.first_id)),
        slots_(tokens_ * routes_.top_k),
        space_(layer, slots_) {}

  void run(const ConstMatrixView& x, const MatrixView& y) {
    if (list_.is_sorted()) sort();
    const int64_t width = layer_.intermediate_;
    const int64_t stride = space_.intermediate_stride;
    const MatrixView activated = buffer(space_.activated, width, stride);
    if (layer_.activates_in_product(list_)) {
      project(layer_.up_, x, activated, true);
    } else {
      const MatrixView up =
          buffer(space_.products, layer_.is_interleaved_ ? 2 * width : width, 2 * stride);
      const MatrixView gate =
          buffer(space_.products + stride * sizeof(uint16_t), width, 2 * stride);
      project(layer_.gate_, x, gate);
      project(layer_.up_, x, up);
      activate(gate, up, activated);
    }
    if (sum_routes_in_product(read_only(activated), y)) return;
    const MatrixView products = buffer(space_.products, layer_.hidden_, space_.hidden_stride);
    project(layer_.down_, read_only(activated), products);
    combine(products, y);
  }

 private:
  template <class T>
  T* at(size_t offset) const {
    return reinterpret_cast<T*>(context_.workspace.data() + offset);
  }

  MatrixView buffer(size_t offset, int64_t columns, int64_t stride) const {
    return {at<void>(offset), DType::BF16, slots_, columns, layer_.options_.device, stride};
  }

  const KernelSet& kernels() const { return layer_.down_.front()->planner().kernels(); }

  Routes routes(bool with_weights) const {
    Routes routes = routes_;
    if (!with_weights) routes.weights = nullptr;
    return routes;
  }

  void sort() {
    const int threads =
        std::min(round_up(std::max(slots_, routes_.experts), kWarpLanes), Sorting::kThreads);
    const Sorting job{
        .routes = routes_,
        .tokens = tokens_,
        .block_tokens = std::max(threads / routes_.top_k, ceil_div(tokens_, Sorting::kMostBlocks)),
        .grouping = list_.grouping,
        .slots = at<int32_t>(space_.route_slots),
        .slot_tokens = at<int32_t>(space_.slot_tokens),
        .list = at<Group>(space_.list),
        .most_groups = list_.most};
    kernels().sort_routes.launch({.grid = {ceil_div<unsigned>(tokens_, job.block_tokens) + 1},
                                  .block = {static_cast<unsigned>(threads)}},
                                 context_.stream, job);
    routes_.slots = job.slots;
  }

  /// Tensor copies cannot gather, but they are faster, which can pay for a copy of each route's
  /// token.
  bool copies_by_slot(const Stack& stack, const Demand& demand) const {
    return Planner::family_for_groups(layer_.gpu_, demand.tokens) == Family::Wgmma &&
           demand.rereads_slots(stack.shape());
  }

  void project(const Projection& projection, const ConstMatrixView& x, const MatrixView& y,
               bool activates = false) const {
    const bool takes_tokens = &projection != &layer_.down_;
    for (const auto& stack : projection) {
      const InputPath path = layer_.path(*stack, takes_tokens, batch_.rounds, x.dtype);
      const Demand demand = list_.demand(path.operand);
      const bool reads_tokens =
          takes_tokens && layer_.prepares_tokens(*stack, path) && !copies_by_slot(*stack, demand);
      const RoutedRows routed{routes(takes_tokens && layer_.options_.weight_on_input), tokens_,
                              slots_, takes_tokens};
      const Inputs inputs =
          stack->inputs(x, path, context_, reads_tokens ? RoutedRows{} : routed, batch_.images);
      Product product = stack->product(inputs, y, batch_.images);
      product.activates = activates;
      product.activation = layer_.options_.activation;
      product.groups = {.most = list_.most,
                        .list = list_.is_sorted() ? at<Group>(space_.list) : nullptr,
                        .reads_tokens = reads_tokens,
                        .slot_tokens = at<int32_t>(space_.slot_tokens),
                        .routes = routes_};
      stack->planner().best(demand).launch(product, context_.stream);
    }
  }

  /// Multiplies by down and sums each token's routes in one launch, if that can be done and pays.
  bool sum_routes_in_product(const ConstMatrixView& x, const MatrixView& y) const {
    const Stack& stack = *layer_.down_.front();
    const InputPath path = layer_.path(stack, false, batch_.rounds, x.dtype);
    const Demand demand = layer_.down_demand(list_, routes_.top_k, stack, path.operand);
    if (demand.duty() != Duty::Tokens || batch_.accumulates) return false;
    const Inputs inputs =
        stack.inputs(x, path, context_, {routes(false), tokens_, slots_}, batch_.images);
    Product product = stack.product(inputs, y, batch_.images);
    product.groups = {.most = list_.most, .routes = routes(!layer_.options_.weight_on_input)};
    stack.planner().best(demand).launch(product, context_.stream);
    return true;
  }

  void activate(const MatrixView& gate, const MatrixView& up, const MatrixView& out) const {
    const Activating job{.activation = layer_.options_.activation,
                         .gate = layer_.gate_.empty() ? nullptr : static_cast<uint16_t*>(gate.data),
                         .up = static_cast<uint16_t*>(up.data),
                         .is_interleaved = layer_.is_interleaved_,
                         .stride = up.row_stride,
                         .out = static_cast<uint16_t*>(out.data),
                         .row_pieces = static_cast<int>(out.row_stride / kThreadColumns),
                         .slots = slots_};
    const auto blocks =
        static_cast<unsigned>(ceil_div(int64_t{job.slots} * job.row_pieces, kRowThreads));
    kernels().activate_rows.launch({.grid = {blocks}, .block = {kRowThreads}}, context_.stream,
                                   job);
  }

  void combine(const MatrixView& products, const MatrixView& y) const {
    const Combining job{.routes = routes(!layer_.options_.weight_on_input),
                        .products = static_cast<uint16_t*>(products.data),
                        .product_stride = products.row_stride,
                        .out = output_rows(y),
                        .accumulates = batch_.accumulates};
    const dim3 grid(tokens_, ceil_div(job.out.columns, kRowThreads * kThreadColumns));
    kernels().combine_routes.launch({.grid = grid, .block = {kRowThreads}}, context_.stream, job);
  }

  const GpuExperts& layer_;
  const GroupList& list_;
  const Batch& batch_;
  const RunContext& context_;
  int tokens_;
  Routes routes_;
  int slots_;  ///< One for each route.
  Workspace space_;
};

GpuExperts::GpuExperts(std::span<const Expert> experts, const MoeOptions& options,
                       const PackContext& context)
    : gpu_(Gpu::open(options.device.index)),
      options_(options),
      experts_(static_cast<int>(experts.size())),
      hidden_(static_cast<int>(experts.front().up.columns())),
      intermediate_(static_cast<int>(experts.front().up.rows())),
      is_interleaved_(interleaves(experts)) {
  for (int image = 0; Projection* projection : projections()) {
    const auto source = [&](size_t expert) {
      return image_source(experts[expert], is_interleaved_, image);
    };
    *projection = stack_images(experts.size(), source, gpu_, context);
    ++image;
  }
}

GpuExperts::GpuExperts(std::span<const PackedShape> shapes, int capacity, const MoeOptions& options)
    : gpu_(Gpu::open(options.device.index)),
      options_(options),
      experts_(capacity),
      hidden_(shapes.back().rows),
      intermediate_(shapes.back().columns),
      is_interleaved_(options.activation.is_gated() && shapes.size() == 2),
      lent_shapes_(shapes.begin(), shapes.end()) {
  for (int image = 0; Projection* projection : projections()) {
    projection->push_back(std::make_unique<Stack>(gpu_, shapes[image], lent_offset(image)));
    ++image;
  }
}

/// In the order of `image_source`.
std::vector<GpuExperts::Projection*> GpuExperts::projections() {
  if (image_count(options_.activation.is_gated(), is_interleaved_) == 2) return {&up_, &down_};
  return {&gate_, &up_, &down_};
}

size_t GpuExperts::lent_offset(int image, int expert) const {
  size_t offset = expert == 0 ? 0 : expert * lent_shapes_.at(image).stride();
  for (int before = 0; before < image; ++before) offset += experts_ * lent_shapes_[before].stride();
  return offset;
}

size_t GpuExperts::nbytes() const {
  size_t bytes = 0;
  for_each_stack([&](const Stack& stack, bool /*takes_tokens*/) { bytes += stack.nbytes(); });
  return bytes;
}

int GpuExperts::chunk_tokens(int64_t top_k) const {
  int routes = static_cast<int>(
      std::clamp<int64_t>(kChunkRoutesPerExpert * routed_experts(experts_, options_),
                          kLeastChunkRoutes, kMostChunkRoutes));
  while (routes > top_k && Workspace(*this, routes).bytes > kMostChunkBytes) routes /= 2;
  return static_cast<int>(std::max<int64_t>(routes / top_k, 1));
}

size_t GpuExperts::workspace_bytes(int64_t tokens, int64_t top_k) const {
  return Workspace(*this, chunk_routes(tokens, top_k)).bytes;
}

InputPath GpuExperts::path(const Stack& stack, bool takes_tokens, bool rounds, DType dtype) const {
  // A token times its routing weight is an fp32 value.
  return stack.path(rounds, takes_tokens && options_.weight_on_input ? DType::F32 : dtype);
}

/// Whether a token is prepared once, if at all, and not for each of its routes.
bool GpuExperts::prepares_tokens(const Stack& stack, InputPath path) const {
  return stack.prepares_alike(path) && !options_.weight_on_input;
}

bool GpuExperts::always_activates_in_product() const {
  return is_interleaved_ && is_sigmoid_gate(options_.activation);
}

bool GpuExperts::activates_in_product(const GroupList& list) const {
  return always_activates_in_product() ||
         (is_interleaved_ &&
          Planner::family_for_groups(gpu_, list.grouping.most_slots) == Family::Mma);
}

/// With few routes, down's product may sum them too, which saves a launch.
Demand GpuExperts::down_demand(const GroupList& list, int top_k, const Stack& stack,
                               Operand operand) const {
  const Demand apart = list.demand(operand);
  if (list.is_sorted() || down_.size() > 1) return apart;
  Demand together = apart;
  together.summed_routes = top_k;
  const Planner& planner = stack.planner();
  return planner.least_microseconds(together) <
                 planner.least_microseconds(apart) + pass_microseconds(gpu_, 0)
             ? together
             : apart;
}

/// Of all that differs between groupings; infinite for one that cannot run. Every 16-bit operand
/// has the same tiles, so the answer for bf16 inputs holds for any.
double GpuExperts::microseconds(const GroupList& list, Question question) const {
  if (!list.is_sorted() && question.routes > kMostUnsortedRoutes) {
    return std::numeric_limits<double>::infinity();
  }
  double total = list.is_sorted() ? pass_microseconds(gpu_, 0) : 0;
  if (!activates_in_product(list))
    total += pass_microseconds(gpu_, 6.0 * question.routes * intermediate_);
  for_each_stack([&](const Stack& stack, bool takes_tokens) {
    const InputPath taken = path(stack, takes_tokens, question.rounds, DType::BF16);
    if (!taken.keeps_values || stack.always_prepares()) {
      // A copy by slot gains more than it costs, and neither is counted.
      const bool is_shared = takes_tokens && prepares_tokens(stack, taken);
      total += prepare_microseconds(gpu_, stack.shape(),
                                    question.routes / (is_shared ? question.top_k : 1));
    }
    const Demand demand = takes_tokens ? list.demand(taken.operand)
                                       : down_demand(list, question.top_k, stack, taken.operand);
    total += stack.planner().least_microseconds(demand) -
             (demand.duty() == Duty::Tokens ? pass_microseconds(gpu_, 0) : 0);
  });
  return total;
}

GpuExperts::Choice GpuExperts::choose(Question question) const {
  return choices_.get(question, [&] {
    Choice choice{{}, std::numeric_limits<double>::infinity()};
    for (const Grouping grouping : kGroupings) {
      const GroupList list(grouping, question.routes, experts_, options_.route_share);
      const double time = microseconds(list, question);
      if (time < choice.microseconds) choice = {list, time};
    }
    return choice;
  });
}

/// Of a call's first chunk.
int GpuExperts::chunk_routes(int64_t tokens, int64_t top_k) const {
  return static_cast<int>(std::min<int64_t>(tokens, chunk_tokens(top_k)) * top_k);
}

bool GpuExperts::rounds_inputs(int64_t tokens, int64_t top_k) const {
  bool declares = false;
  bool emulates = false;
  for_each_stack([&](const Stack& stack, bool /*takes_tokens*/) {
    declares |= stack.declares_rounding();
    emulates |= stack.declares_rounding() && !stack.rounds_natively();
  });
  if (!declares || options_.activations == Activations::Wide) return false;
  if (options_.activations == Activations::Declared) return true;
  const int routes = chunk_routes(tokens, top_k);
  const auto choices = static_cast<int>(top_k);
  // Where weights' bytes set the pace, the estimates differ by less than their error.
  constexpr double kMargin = 0.975;
  return !emulates && choose({routes, choices, true}).microseconds <
                          kMargin * choose({routes, choices, false}).microseconds;
}

MoeLaunch GpuExperts::launch(int64_t tokens, int64_t top_k, DType dtype) const {
  return launch(tokens, top_k, dtype, rounds_inputs(tokens, top_k));
}

MoeLaunch GpuExperts::launch(int64_t tokens, int64_t top_k, DType dtype, bool rounds) const {
  const GroupList list =
      choose({chunk_routes(tokens, top_k), static_cast<int>(top_k), rounds}).list;
  MoeLaunch launch{rounds ? Activations::Declared : Activations::Wide,
                   list.is_sorted() ? text("groups of {}", list.grouping.most_slots) : "unsorted"};
  for_each_stack([&](const Stack& stack, bool takes_tokens) {
    const InputPath taken = path(stack, takes_tokens, rounds, takes_tokens ? dtype : DType::BF16);
    const Demand demand = takes_tokens
                              ? list.demand(taken.operand)
                              : down_demand(list, static_cast<int>(top_k), stack, taken.operand);
    launch.kernel += "; " + to_string(stack.planner().best(demand));
    if (demand.duty() == Duty::Tokens) launch.kernel += " and sum";
  });
  return launch;
}

void GpuExperts::add(const Batch& batch, const ConstMatrixView& x, const Routing& routing,
                     const MatrixView& sums, const RunContext& context) const {
  const int64_t top_k = routing.ids.columns;
  const int64_t step = chunk_tokens(top_k);
  for (int64_t first = 0; first < x.rows; first += step) {
    const Range tokens{first, std::min(first + step, x.rows)};
    const GroupList list =
        choose({static_cast<int>(tokens.size() * top_k), static_cast<int>(top_k), batch.rounds})
            .list;
    Chunk(*this, list, batch, rows_of(routing, tokens), context)
        .run(rows_of(x, tokens), rows_of(sums, tokens));
  }
}

void GpuExperts::forward(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
                         const RunContext& context) const {
  const DeviceGuard guard(gpu_.index);
  add({.experts = experts_, .rounds = rounds_inputs(x.rows, routing.ids.columns)}, x, routing, y,
      context);
}

bool GpuExperts::try_forward(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
                             const RunContext& context, Grouping grouping, bool rounds) const {
  const Question question{static_cast<int>(x.rows * routing.ids.columns),
                          static_cast<int>(routing.ids.columns), rounds};
  const GroupList list(grouping, question.routes, experts_);
  if (microseconds(list, question) == std::numeric_limits<double>::infinity()) return false;
  const DeviceGuard guard(gpu_.index);
  const Batch all{.experts = experts_, .rounds = rounds};
  Chunk(*this, list, all, routing, context).run(x, y);
  return true;
}

std::unique_ptr<PackedExperts> pack_experts(std::span<const Expert> experts,
                                            const MoeOptions& options, const PackContext& context) {
  return std::make_unique<GpuExperts>(experts, options, context);
}

}  // namespace sprat::cuda
