#include "hybrid/pass.h"

#include <algorithm>
#include <utility>

namespace sprat::hybrid {
namespace {

/// More blocks than this would only crowd the bus.
constexpr int64_t kMostBusBlocks = 64;
constexpr int64_t kMostBlocks = 2048;

unsigned blocks_for(int64_t items, int threads, bool crosses_bus) {
  return std::min(ceil_div<int64_t>(items, threads), crosses_bus ? kMostBusBlocks : kMostBlocks);
}

class Pass {
 public:
  Pass(const Store& store, const Wiring& wiring, PassMethod method, const ConstMatrixView& x,
       const Routing& routing, const RunContext& context)
      : store_(store),
        wiring_(wiring),
        method_(method),
        x_(x),
        routing_(routing),
        context_(context),
        top_k_(routing.ids.columns),
        letter_(wiring.mailbox_bytes, x.rows, top_k_, x.columns, x.dtype),
        space_(store.kinds(), x.rows, top_k_, method.streams) {}

  Receiving run(const MatrixView& y) {
    if (method_.streams) record(wiring_.pass_began, context_.stream);
    send();
    for (const Kind& kind : store_.kinds()) {
      if (kind.resident) add(*kind.resident, kind.images, kind.gpu_places);
    }
    if (method_.streams) stream();
    return {.out = cuda::output_rows(y),
            .tokens = static_cast<int>(x_.rows),
            .sums = has_sums_ ? reinterpret_cast<const float*>(at(space_.sums)) : nullptr,
            .mailbox = mailbox(),
            .state = wiring_.state,
            .letter = letter_,
            .timeout_nanoseconds = wiring_.timeout.count()};
  }

 private:
  std::byte* at(size_t offset) const { return context_.workspace.data() + offset; }
  Mailbox* mailbox() const { return method_.streams ? nullptr : wiring_.mailbox; }

  void send() const {
    const Sending job{.routes = cuda::routes_of(routing_, store_.experts()),
                      .tokens = static_cast<int>(x_.rows),
                      .places = store_.places(),
                      .gpu_places = store_.gpu_places(),
                      .counts = wiring_.counts,
                      .route_places = reinterpret_cast<int32_t*>(at(space_.route_places)),
                      .mailbox = mailbox(),
                      .state = wiring_.state,
                      .letter = letter_,
                      .request = {.tokens = static_cast<uint16_t>(x_.rows),
                                  .top_k = static_cast<uint8_t>(top_k_),
                                  .may_defer = method_.may_defer,
                                  .dtype = x_.dtype},
                      .x = static_cast<const std::byte*>(x_.data),
                      .x_stride_bytes = cuda::stride_bytes(x_),
                      .row_bytes = static_cast<int>(x_.columns) * size_of(x_.dtype),
                      .copies_pieces = cuda::has_whole_rows(x_, cuda::kPieceBytes),
                      .may_be_open = method_.may_be_open};
    const int64_t items =
        x_.rows * (method_.streams ? top_k_ : ceil_div(job.row_bytes, cuda::kPieceBytes));
    wiring_.kernels.send.launch({.grid = {blocks_for(items, Sending::kThreads, !method_.streams)},
                                 .block = {Sending::kThreads}},
                                context_.stream, job);
  }

  /// Adds the routes of the experts in those places to the sums.
  void add(const cuda::GpuExperts& experts, const std::byte* images, Range places) {
    const Device device = x_.device;
    experts.add({.images = images,
                 .first_id = static_cast<int>(places.begin),
                 .experts = static_cast<int>(places.size()),
                 .rounds = method_.rounds,
                 .accumulates = std::exchange(has_sums_, true)},
                x_,
                {{at(space_.route_places), DType::I32, x_.rows, top_k_, device}, routing_.weights},
                {at(space_.sums), DType::F32, x_.rows, letter_.row_stride, device}, context_);
  }

  void stream() {
    wait_for(wiring_.pass_began, wiring_.copies.get());
    int number = 0;
    for (const Kind& kind : store_.kinds()) {
      for (int64_t first = 0; first < kind.cpu_places.size(); first += kind.batch_experts) {
        stream_batch(kind, {first, std::min(first + kind.batch_experts, kind.cpu_places.size())},
                     number++);
      }
    }
  }

  void stream_batch(const Kind& kind, Range slots, int number) {
    const PassSpace::Landing landing = space_.landings[number % 2];
    const OwnedEvent& freed = wiring_.landing_freed[number % 2];
    Stream copies = wiring_.copies.get();
    const auto copy = [&](size_t to, const std::byte* from, size_t each) {
      queue_copy(at(to), from + slots.begin * each, slots.size() * each, copies);
    };
    if (number >= 2) wait_for(freed, copies);
    copy(landing.outlines, kind.outlines, kind.format.outline_bytes());
    copy(landing.slots, kind.slots, kind.format.slot_bytes());
    record(wiring_.batch_landed, copies);
    wait_for(wiring_.batch_landed, context_.stream);
    for (int image = 0; image < std::ssize(kind.format.shapes); ++image) {
      Conversion job = kind.conversion(image, *kind.streamed, at(space_.images));
      job.slots.first = at(landing.slots);
      job.outlines.first = at(landing.outlines);
      wiring_.kernels.convert(Direction::ToGpu, job, static_cast<int>(slots.size()),
                              context_.stream);
    }
    record(freed, context_.stream);
    const int64_t first = kind.cpu_places.begin;
    add(*kind.streamed, at(space_.images), {first + slots.begin, first + slots.end});
  }

  const Store& store_;
  const Wiring& wiring_;
  PassMethod method_;
  const ConstMatrixView& x_;
  const Routing& routing_;
  const RunContext& context_;
  int64_t top_k_;
  Letter letter_;
  PassSpace space_;
  bool has_sums_ = false;
};

}  // namespace

Receiving queue_pass(const Store& store, const Wiring& wiring, PassMethod method,
                     const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
                     const RunContext& context) {
  return Pass(store, wiring, method, x, routing, context).run(y);
}

void queue_output(const Wiring& wiring, const Receiving& job, Stream stream) {
  const int64_t pieces = job.tokens * job.letter.row_stride / cuda::kThreadColumns;
  const unsigned blocks = blocks_for(pieces, Receiving::kThreads, job.mailbox != nullptr);
  wiring.kernels.receive.launch({.grid = {blocks}, .block = {Receiving::kThreads}}, stream, job);
}

}  // namespace sprat::hybrid
