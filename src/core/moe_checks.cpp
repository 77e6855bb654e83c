#include "core/moe_checks.h"

#include <cmath>

#include "core/text.h"

namespace sprat {
namespace {

void check_shape(const Weight& weight, std::string_view role, int64_t rows, int64_t columns,
                 const Weight& model) {
  if (weight.rows() != rows || weight.columns() != columns) {
    fail("{}: the {} projection is [{}, {}], needed [{}, {}] to match {}", weight.name(), role,
         weight.rows(), weight.columns(), rows, columns, model.name());
  }
}

void check_bias(const Weight& weight, std::string_view role, std::span<const float> bias) {
  if (!bias.empty() && std::ssize(bias) != weight.rows()) {
    fail("{}: the {} bias has {} values, needed {}", weight.name(), role, bias.size(),
         weight.rows());
  }
}

}  // namespace

void check_activation(const Activation& activation) {
  if (activation.kind > Activation::Kind::Situ) {
    fail("unknown kind of activation {}", static_cast<int>(activation.kind));
  }
  const auto check = [&](std::string_view parameter, float value, bool may_be_zero) {
    if (!std::isfinite(value) || value < 0 || (value == 0 && !may_be_zero)) {
      fail("the {} activation's {} is {}, needed a finite number {}", to_string(activation.kind),
           parameter, value, may_be_zero ? "of 0 or more" : "above 0");
    }
  };
  check("limit", activation.limit, true);
  check("alpha", activation.alpha, false);
  check("beta", activation.beta, false);
  check("linear_beta", activation.linear_beta, true);
}

void check_expert(const Expert& expert) {
  const Weight& up = expert.up;
  check_shape(expert.down, "down", up.columns(), up.rows(), up);
  check_bias(up, "up", expert.up_bias);
  check_bias(expert.down, "down", expert.down_bias);
  if (expert.gate) {
    check_shape(*expert.gate, "gate", up.rows(), up.columns(), up);
    check_bias(*expert.gate, "gate", expert.gate_bias);
  } else if (!expert.gate_bias.empty()) {
    fail("{}: found a gate bias in an expert with no gate", up.name());
  }
}

void check_experts(std::span<const Expert> experts, const Activation& activation) {
  check_activation(activation);
  if (experts.empty() || experts.size() > kMostExperts) {
    fail("found {} experts in a layer, needed 1 to {}", experts.size(), kMostExperts);
  }
  const Weight& first = experts.front().up;
  for (const Expert& expert : experts) {
    if (expert.gate.has_value() != activation.is_gated()) {
      fail("{}: expert {} has {} gate, but the {} activation takes {}", expert.up.name(),
           &expert - experts.data(), expert.gate ? "a" : "no", to_string(activation.kind),
           expert.gate ? "none" : "one");
    }
    check_shape(expert.up, "up", first.rows(), first.columns(), first);
    check_expert(expert);
  }
}

std::string layer_name(std::span<const Expert> experts) {
  const std::string& name = experts.front().up.name();
  const size_t leaf = name.rfind('.');
  if (leaf == std::string::npos || leaf == 0) return name;
  const size_t number = name.find_last_not_of("0123456789", leaf - 1);
  return number != std::string::npos && name[number] == '.' ? name.substr(0, number) : name;
}

void check_top_k(std::string_view name, int64_t top_k) {
  if (top_k < 1 || top_k > kMostRoutes) {
    fail("{}: found a top_k of {}, needed 1 to {}", name, top_k, kMostRoutes);
  }
}

void check_routing(const CallChecks& call, const Routing& routing, int64_t tokens) {
  constexpr DType kIdTypes[] = {DType::I32, DType::I64};
  const int64_t top_k = routing.ids.columns;
  check_top_k(call.name, top_k);
  call.matrix("matrix of expert ids", routing.ids, tokens, top_k, kIdTypes);
  call.matrix("matrix of routing weights", routing.weights, tokens, top_k);
}

void check_router(const CallChecks& call, const ConstMatrixView& logits,
                  const RouterOptions& options, int64_t top_k) {
  const int64_t experts = logits.columns;
  if (experts < 1 || experts > kMostExperts) {
    fail("{}: found logits for {} experts, needed 1 to {}", call.name, experts, kMostExperts);
  }
  call.matrix("matrix of logits", logits);
  check_top_k(call.name, top_k);
  if (options.scoring > Scoring::SqrtSoftplus) {
    fail("{}: unknown scoring {}", call.name, static_cast<int>(options.scoring));
  }
  if (options.groups < 1 || experts % options.groups != 0) {
    fail("{}: cannot cut {} experts into {} equal groups", call.name, experts, options.groups);
  }
  if (options.top_groups < 1 || options.top_groups > options.groups) {
    fail("{}: cannot keep the best {} of {} groups", call.name, options.top_groups, options.groups);
  }
  const int64_t group_size = experts / options.groups;
  const int terms = options.group_score_terms;
  if (terms < 1 || terms > 2 || (options.top_groups < options.groups && terms > group_size)) {
    fail("{}: cannot score a group of {} experts by its best {}; needed 1 or 2 of them", call.name,
         group_size, terms);
  }
  if (top_k > options.top_groups * group_size) {
    fail("{}: cannot choose {} of {} experts", call.name, top_k, options.top_groups * group_size);
  }
  if (!std::isfinite(options.scale)) {
    fail("{}: found a scale of {}, needed a finite number", call.name, options.scale);
  }
  if (reinterpret_cast<uintptr_t>(options.correction_bias) % sizeof(float) != 0) {
    fail("{}: the correction bias is not aligned to its element size", call.name);
  }
}

}  // namespace sprat
