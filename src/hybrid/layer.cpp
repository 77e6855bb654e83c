// A hybrid layer: it chooses how a call runs, cuts it into passes, and keeps calls in order.

#include <algorithm>
#include <optional>
#include <utility>

#include "core/moe_checks.h"
#include "core/packed_segment.h"
#include "core/text.h"
#include "cpu/backend.h"
#include "cpu/tasks.h"
#include "hybrid/backend.h"
#include "hybrid/cost_model.h"
#include "hybrid/host_half.h"
#include "hybrid/pass.h"

namespace sprat::hybrid {
namespace {

/// Each pass on the CPU reads the weights again. Letters of this share of their size give every
/// expert dozens of tokens, which is enough to hide that.
constexpr int64_t kWeightBytesPerLetterByte = 32;

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status{};
  cuda::check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query a stream");
  return status != cudaStreamCaptureStatusNone;
}

void finish_all() { cuda::check(cudaDeviceSynchronize(), "finish the GPU's work"); }

PackContext with_executor(PackContext context, Executor& executor) {
  context.executor = &executor;
  return context;
}

class HybridLayer final : public Layer {
 public:
  HybridLayer(std::span<const Expert> experts, const MoeOptions& options,
              const PackContext& context, const std::shared_ptr<Dispatcher>& dispatcher,
              std::shared_ptr<Deferral> deferral)
      : options_(options),
        experts_(std::ssize(experts)),
        hidden_(experts.front().up.columns()),
        store_(experts, options, with_executor(context, dispatcher->executor())),
        costs_(options.device.index, cpu::kernel_path(), dispatcher->executor().concurrency(),
               cpu_experts(), static_cast<double>(store_.host_bytes()) / cpu_experts(),
               (experts.front().gate ? 3.0 : 2.0) * hidden_ * experts.front().up.rows()),
        ledger_(allocate_packed(context, ledger_bytes(), options.device)),
        mailbox_(std::max<int64_t>(store_.host_bytes() / kWeightBytesPerLetterByte,
                                   Letter::capacity_for(Deferral::kMostTokens, hidden_)),
                 context.allocator),
        host_(layer_name(experts), store_.cpu_layer(), hidden_, {mailbox_.data(), mailbox_.size()},
              dispatcher, std::move(deferral)) {
    cuda::check(mailbox_.lock(), "lock host memory for a hybrid layer");
    wiring_.mailbox = reinterpret_cast<Mailbox*>(mailbox_.on_gpu());
    wiring_.mailbox_bytes = static_cast<int64_t>(mailbox_.size());
    wiring_.counts = static_cast<unsigned long long*>(ledger_.get());
    wiring_.state = reinterpret_cast<ExchangeState*>(wiring_.counts + experts_);
    wiring_.timeout = options.hybrid.cpu_timeout;
    clear_ledger(ledger_bytes());
  }

  /// Queued calls still need the CPU's answers.
  ~HybridLayer() override {
    try {
      const cuda::DeviceGuard guard(options_.device.index);
      finish_all();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // The driver has shut down or failed, and runs nothing more.
    }
  }

  size_t nbytes() const override { return store_.gpu_bytes() + ledger_bytes() + host_nbytes(); }
  size_t host_nbytes() const override { return store_.host_bytes() + mailbox_.size(); }

  size_t workspace_bytes(int64_t tokens, int64_t top_k) const override {
    const bool may_stream = tokens >= least_streamed_tokens(top_k);
    const int64_t on_cpu = most_cpu_tokens(top_k, DType::BF16);
    const int64_t most = may_stream ? std::max(on_cpu, kMostStreamedTokens) : on_cpu;
    return PassSpace(store_.kinds(), std::min(tokens, most), top_k, may_stream).bytes;
  }

  MoeLaunch launch(int64_t tokens, int64_t top_k, DType dtype) const override {
    const std::scoped_lock lock(mutex_);
    const Schedule schedule = schedule_for(tokens, top_k, dtype);
    const int64_t rows = ceil_div(tokens, schedule.passes);
    MoeLaunch launch;
    if (!schedule.streams) {
      launch = host_.experts().launch(rows, top_k, dtype);
      launch.kernel = "CPU: " + launch.kernel;
    }
    if (schedule.rounds) launch.activations = Activations::Declared;
    const auto describe = [&](std::string_view role, const cuda::GpuExperts& layer) {
      launch.kernel += text("{}{}: {}", launch.kernel.empty() ? "" : " | ", role,
                            layer.launch(rows, top_k, dtype, schedule.rounds).kernel);
    };
    for (const Kind& kind : store_.kinds()) {
      if (schedule.streams && kind.streamed) describe("streamed", *kind.streamed);
      if (kind.resident) describe("GPU", *kind.resident);
    }
    return launch;
  }

  void forward(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
               const RunContext& context) const override {
    const std::scoped_lock lock(mutex_);
    const cuda::DeviceGuard guard(options_.device.index);
    begin(x, routing, y, context);
    end(context.stream);
  }

  uint64_t submit(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
                  const RunContext& context) const override {
    const std::scoped_lock lock(mutex_);
    const cuda::DeviceGuard guard(options_.device.index);
    begin(x, routing, y, context);
    return calls_;
  }

  void collect(uint64_t ticket, Stream stream) const override {
    const std::scoped_lock lock(mutex_);
    const cuda::DeviceGuard guard(options_.device.index);
    if (ticket != calls_ || !last_output_) {
      fail("{}: cannot collect this call, which was collected already or displaced by a later one",
           host_.name());
    }
    end(stream);
  }

  void check() const override { host_.check(); }

  std::vector<int32_t> gpu_experts() const override {
    const std::scoped_lock lock(mutex_);
    return store_.gpu_experts();
  }

  HybridUsage usage() const override {
    const cuda::DeviceGuard guard(options_.device.index);
    HybridUsage usage{route_counts()};
    const auto paused = pause();
    usage.cpu_calls = host_.usage().calls;
    usage.cpu_seconds = host_.usage().seconds;
    return usage;
  }

  int64_t rebalance(int64_t most_moves, const Allocator& allocator) override {
    const std::scoped_lock lock(mutex_);
    const cuda::DeviceGuard guard(options_.device.index);
    if (last_output_) fail("{}: cannot rebalance between submit and collect", host_.name());
    const std::vector<Swap> swaps = store_.best_swaps(route_counts(), most_moves);
    // Outside the pause, since an allocator may run any code, such as another layer's destructor.
    const auto scratch = swaps.empty() ? nullptr
                                       : allocate_packed({.allocator = allocator},
                                                         store_.swap_bytes(), options_.device);
    const auto paused = pause();
    if (!swaps.empty()) {
      auto rearranged = store_.cpu_layer(swaps);
      store_.swap(swaps, static_cast<std::byte*>(scratch.get()), wiring_.kernels,
                  wiring_.copies.get());
      host_.replace(std::move(rearranged));
    }
    clear_ledger(sizeof(uint64_t) * experts_);
    host_.usage() = {};
    return std::ssize(swaps);
  }

  bool shares_threads_with(const Layer& other) const override {
    return &host_.dispatcher() == &static_cast<const HybridLayer&>(other).host_.dispatcher();
  }
  std::unique_lock<std::mutex> pause() const override { return host_.dispatcher().pause(); }

 private:
  struct Schedule {
    bool streams = false;
    int64_t passes = 1;
    bool rounds = false;  ///< One choice for both devices, so that they compute the same function.
  };

  int64_t cpu_experts() const { return experts_ - store_.gpu_places(); }

  /// The ledger, on the GPU, has each expert's count of routes and then the `ExchangeState`.
  size_t ledger_bytes() const { return sizeof(uint64_t) * experts_ + sizeof(ExchangeState); }

  void clear_ledger(size_t bytes) const {
    finish_all();  // The allocator may have taken the memory from work that is still queued.
    cuda::check(cudaMemsetAsync(ledger_.get(), 0, bytes, wiring_.copies.get()),
                "clear a layer's counts");
    finish(wiring_.copies.get());
  }

  std::vector<int64_t> route_counts() const {
    std::vector<int64_t> routes(experts_);
    finish_all();
    cuda::check(cudaMemcpy(routes.data(), wiring_.counts, std::span(routes).size_bytes(),
                           cudaMemcpyDefault),
                "read a layer's counts");
    return routes;
  }

  int64_t least_streamed_tokens(int64_t top_k) const {
    if (!store_.can_stream()) return kMostTokens + 1;
    return options_.hybrid.stream_from_tokens.value_or(
        costs_.least_streamed_tokens(options_.route_share * top_k * cpu_experts() / experts_));
  }

  int64_t most_cpu_tokens(int64_t top_k, DType dtype) const {
    return Letter::tokens_within(wiring_.mailbox_bytes, top_k, hidden_, dtype);
  }

  Schedule schedule_for(int64_t tokens, int64_t top_k, DType dtype) const {
    Schedule schedule;
    schedule.streams =
        tokens >= least_streamed_tokens(top_k) && !host_.deferral().applies_to(tokens);
    schedule.passes =
        ceil_div(tokens, schedule.streams ? kMostStreamedTokens : most_cpu_tokens(top_k, dtype));
    const int64_t rows = ceil_div(tokens, schedule.passes);
    // The CPU is the slower half, so it has the choice if there is one.
    schedule.rounds =
        !schedule.streams && host_.experts().activations(rows, top_k) == Activations::Declared;
    if (schedule.streams || options_.activations == Activations::Declared) {
      for (const Kind& kind : store_.kinds()) {
        schedule.rounds |=
            (kind.streamed ? kind.streamed : kind.resident)->rounds_inputs(rows, top_k);
      }
    }
    return schedule;
  }

  /// Queues all of a call but the kernel that writes its last pass's output.
  void begin(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
             const RunContext& context) const {
    check();
    const Schedule schedule = schedule_for(x.rows, routing.ids.columns, x.dtype);
    if (!is_capturing(context.stream)) {
      if (!schedule.streams) host_.dispatcher().expect_call();
      wait_for(call_ended_, context.stream);
    }
    last_output_.reset();
    ++calls_;
    const PassMethod method{schedule.streams, schedule.rounds, x.rows <= Deferral::kMostTokens,
                            std::exchange(is_open_, true)};
    for (int64_t pass = 0; pass < schedule.passes; ++pass) {
      const Range tokens = cpu::share_of(x.rows, schedule.passes, pass);
      const Receiving output = queue_pass(store_, wiring_, method, rows_of(x, tokens),
                                          rows_of(routing, tokens), rows_of(y, tokens), context);
      if (tokens.end == x.rows) {
        last_output_ = output;
      } else {
        queue_output(wiring_, output, context.stream);
      }
    }
  }

  void end(Stream stream) const {
    queue_output(wiring_, *std::exchange(last_output_, std::nullopt), stream);
    is_open_ = false;
    if (!is_capturing(stream)) record(call_ended_, stream);
  }

  MoeOptions options_;
  int64_t experts_;
  int64_t hidden_;
  Store store_;
  StreamCosts costs_;
  std::shared_ptr<void> ledger_;
  HostPages mailbox_;
  mutable HostHalf host_;
  Wiring wiring_;
  /// Calls share the mailbox, so each eager one follows the last, whatever their streams.
  OwnedEvent call_ended_ = new_event();

  mutable std::mutex mutex_;
  mutable uint64_t calls_ = 0;
  mutable bool is_open_ = false;  ///< A call has begun and not ended, or was abandoned.
  mutable std::optional<Receiving> last_output_;
};

}  // namespace

std::unique_ptr<Layer> pack_experts(std::span<const Expert> experts, const MoeOptions& options,
                                    const PackContext& context,
                                    std::shared_ptr<Deferral> deferral) {
  const cuda::DeviceGuard guard(cuda::Gpu::open(options.device.index).index);
  return std::make_unique<HybridLayer>(experts, options, context,
                                       Dispatcher::shared(options.hybrid), std::move(deferral));
}

}  // namespace sprat::hybrid
