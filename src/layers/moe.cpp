#include "sprat/moe.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/moe_checks.h"
#include "core/text.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "hybrid/backend.h"

namespace sprat {
namespace {

constexpr double kLeastRouteShare = 1e-6;
constexpr uint64_t kNothingToCollect = 0;

void check_options(std::string_view name, const MoeOptions& options, int64_t experts) {
  if (std::isnan(options.route_share) || options.route_share < kLeastRouteShare ||
      options.route_share > 1) {
    fail("{}: route_share is {}, needed {} to 1", name, options.route_share, kLeastRouteShare);
  }
  const HybridOptions& hybrid = options.hybrid;
  if (hybrid.stream_from_tokens.value_or(1) < 1) {
    fail("{}: stream_from_tokens is {}, needed 1 or more", name, *hybrid.stream_from_tokens);
  }
  if (hybrid.cpu_timeout.count() < 1 || hybrid.cpu_timeout > std::chrono::hours(24)) {
    fail("{}: cpu_timeout is {} ms, needed 1 ms to a day", name, hybrid.cpu_timeout.count());
  }
  if (!hybrid.gpu_experts) return;
  std::vector<bool> is_listed(experts);
  for (const int32_t expert : *hybrid.gpu_experts) {
    if (!options.device.is_cuda()) {
      fail("{}: gpu_experts lists experts, but the device is the CPU; use cuda", name);
    }
    if (expert < 0 || expert >= experts) {
      fail("{}: gpu_experts lists {}, needed numbers from 0 to {}", name, expert, experts - 1);
    }
    if (is_listed[expert]) fail("{}: gpu_experts lists {} twice", name, expert);
    is_listed[expert] = true;
  }
}

}  // namespace

struct Moe::State {
  std::string name;
  int64_t experts = 0;
  int64_t hidden_features = 0;
  int64_t intermediate_features = 0;
  MoeOptions options;
  std::unique_ptr<PackedExperts> packed;

  hybrid::Layer* hybrid = nullptr;  ///< `packed`, if it is one.
  std::shared_ptr<hybrid::Deferral> deferral = std::make_shared<hybrid::Deferral>();

  CallChecks checks() const { return {name, options.device}; }

  /// False if the call has no tokens.
  bool check_call(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
                  const RunContext& context) const {
    checks().activations("input", x, hidden_features);
    checks().output(y, x, hidden_features);
    check_routing(checks(), routing, x.rows);
    if (x.rows == 0) return false;
    checks().workspace(context, packed->workspace_bytes(x.rows, routing.ids.columns));
    return true;
  }
};

Moe::Moe(std::span<const Expert> experts, const MoeOptions& options, const PackContext& context) {
  check_experts(experts, options.activation);
  auto state = std::make_shared<State>();
  state->name = layer_name(experts);
  check_options(state->name, options, std::ssize(experts));
  state->experts = std::ssize(experts);
  state->hidden_features = experts.front().up.columns();
  state->intermediate_features = experts.front().up.rows();
  state->options = options;
  const auto& on_gpu = options.hybrid.gpu_experts;
  if (options.device.is_cuda() && on_gpu && on_gpu->size() < experts.size()) {
    if (!experts.front().up.has_values())
      fail("{}: a hybrid layer needs real weights", state->name);
    auto layer = hybrid::pack_experts(experts, options, context, state->deferral);
    state->hybrid = layer.get();
    state->packed = std::move(layer);
  } else if (options.device.is_cuda()) {
    state->packed = cuda::pack_experts(experts, state->options, context);
  } else {
    state->options.device = Device::cpu();
    state->packed = cpu::pack_experts(experts, state->options, context);
  }
  state_ = std::move(state);
}

int64_t Moe::experts() const { return state_->experts; }
int64_t Moe::hidden_features() const { return state_->hidden_features; }
int64_t Moe::intermediate_features() const { return state_->intermediate_features; }
const MoeOptions& Moe::options() const { return state_->options; }

size_t Moe::nbytes() const { return state_->packed->nbytes(); }

size_t Moe::host_nbytes() const {
  if (state_->hybrid != nullptr) return state_->hybrid->host_nbytes();
  return options().device.is_cuda() ? 0 : nbytes();
}

size_t Moe::workspace_bytes(int64_t tokens, int64_t top_k) const {
  check_top_k(state_->name, top_k);
  return tokens < 1 ? 0 : state_->packed->workspace_bytes(std::min(tokens, kMostTokens), top_k);
}

MoeLaunch Moe::launch(int64_t tokens, int64_t top_k, DType dtype) const {
  state_->checks().batch(tokens, dtype);
  check_top_k(state_->name, top_k);
  return tokens == 0 ? MoeLaunch{} : state_->packed->launch(tokens, top_k, dtype);
}

void Moe::forward(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
                  const RunContext& context) const {
  if (!state_->check_call(x, routing, y, context)) return;
  if (!options().device.is_cuda() && state_->deferral->applies_to(x.rows)) {
    return state_->deferral->run(*state_->packed, x, routing, y, context, true, [](int64_t) {});
  }
  state_->packed->forward(x, routing, y, context);
}

uint64_t Moe::submit(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
                     const RunContext& context) const {
  if (state_->hybrid != nullptr && state_->check_call(x, routing, y, context)) {
    return state_->hybrid->submit(x, routing, y, context);
  }
  forward(x, routing, y, context);
  return kNothingToCollect;
}

void Moe::collect(uint64_t ticket, Stream stream) const {
  if (state_->hybrid != nullptr && ticket != kNothingToCollect)
    state_->hybrid->collect(ticket, stream);
}

void Moe::check() const {
  if (state_->hybrid != nullptr) state_->hybrid->check();
}

std::vector<int32_t> Moe::gpu_experts() const {
  if (state_->hybrid != nullptr) return state_->hybrid->gpu_experts();
  std::vector<int32_t> all(options().device.is_cuda() ? experts() : 0);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

HybridUsage Moe::usage() const {
  if (state_->hybrid != nullptr) return state_->hybrid->usage();
  return {.routes = std::vector<int64_t>(experts())};
}

// NOLINTBEGIN(readability-make-member-function-const): they change what copies share.

int64_t Moe::rebalance(int64_t most_moves, const Allocator& allocator) {
  if (most_moves < 0) fail("{}: most_moves is {}, needed 0 or more", state_->name, most_moves);
  return state_->hybrid != nullptr ? state_->hybrid->rebalance(most_moves, allocator) : 0;
}

void Moe::defer_to(Moe& next, int routes) {
  const State& from = *state_;
  const State& to = *next.state_;
  if (routes < 0 || routes > kMostRoutes) {
    fail("{}: cannot defer {} experts of a token, needed 0 to {}", from.name, routes, kMostRoutes);
  }
  if (from.hybrid == nullptr && from.options.device.is_cuda()) return;  // It has no CPU routes.
  const bool are_served_in_order =
      from.hybrid != nullptr && to.hybrid != nullptr
          ? from.hybrid->shares_threads_with(*to.hybrid)
          : !from.options.device.is_cuda() && !to.options.device.is_cuda();
  if (&from == &to || !are_served_in_order || from.hidden_features != to.hidden_features) {
    fail(
        "{}: cannot defer experts to {}; needed another layer of the same width, with experts on "
        "the same CPU threads",
        from.name, to.name);
  }
  const auto paused =
      from.hybrid != nullptr ? from.hybrid->pause() : std::unique_lock<std::mutex>();
  from.deferral->link(to.deferral, routes, from.hidden_features);
}

// NOLINTEND(readability-make-member-function-const)

int64_t experts_that_fit(std::span<const ExpertLayerSize> layers, Device device, size_t bytes,
                         int64_t tokens, int64_t top_k) {
  constexpr std::string_view kName = "experts_that_fit";
  if (!device.is_cuda()) fail("{}: the device is the CPU, needed a GPU", kName);
  check_top_k(kName, top_k);
  for (const ExpertLayerSize& layer : layers) {
    check_experts({&layer.largest, 1}, layer.activation);
    if (layer.experts < 1 || layer.experts > kMostExperts) {
      fail("{}: a layer has {} experts, needed 1 to {}", kName, layer.experts, kMostExperts);
    }
  }
  return hybrid::experts_that_fit(layers, device.index, bytes,
                                  std::clamp<int64_t>(tokens, 1, kMostTokens), top_k);
}

}  // namespace sprat
