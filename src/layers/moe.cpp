#include "sprat/moe.h"

#include <algorithm>

#include "core/moe_checks.h"
#include "core/text.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace sprat {
namespace {

constexpr double kLeastRouteShare = 1e-6;

}  // namespace

struct Moe::State {
  std::string name;
  int64_t experts = 0;
  int64_t hidden_features = 0;
  int64_t intermediate_features = 0;
  MoeOptions options;
  std::unique_ptr<PackedExperts> packed;

  CallChecks checks() const { return {name, options.device}; }
};

Moe::Moe(std::span<const Expert> experts, const MoeOptions& options, const PackContext& context) {
  check_experts(experts, options.activation);
  auto state = std::make_shared<State>();
  state->name = layer_name(experts);
  if (!(options.route_share >= kLeastRouteShare && options.route_share <= 1)) {
    fail("{}: route_share is {}, needed {} to 1", state->name, options.route_share,
         kLeastRouteShare);
  }
  state->experts = std::ssize(experts);
  state->hidden_features = experts.front().up.columns();
  state->intermediate_features = experts.front().up.rows();
  state->options = options;
  if (options.device.is_cuda()) {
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
  const CallChecks checks = state_->checks();
  checks.activations("input", x, state_->hidden_features);
  checks.output(y, x, state_->hidden_features);
  check_routing(checks, routing, x.rows);
  if (x.rows == 0) return;
  checks.workspace(context, workspace_bytes(x.rows, routing.ids.columns));
  state_->packed->forward(x, routing, y, context);
}

}  // namespace sprat
