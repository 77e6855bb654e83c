#include "checkpoint/expert_config.h"

#include <algorithm>
#include <limits>

#include "core/text.h"

namespace sprat::checkpoint {
namespace {

/// These change the function in ways that `Activation` cannot express, such as a limit for each
/// layer that applies after the SiLU.
void refuse_other_functions(const Json& config) {
  for (const std::string_view key :
       {"swiglu_limits", "expert_swiglu_limit_list", "mlp_gate_softcap", "mlp_up_softcap"}) {
    for (const Json& value : config[key].items()) {
      if (value.number(0) != 0) value.reject("0, since sprat does not have this activation");
    }
  }
}

Activation named_activation(const Json& config) {
  const std::string family = config["model_type"].keyword();
  // These configs say "silu".
  if (family == "gpt_oss" || config["swiglu_alpha"]) return parse_activation("gpt_oss");
  const Json name =
      config["mlp_hidden_act"].or_else(config["hidden_activation"]).or_else(config["hidden_act"]);
  if (!name && family == "lfm2_moe") return parse_activation("silu");
  if (!name) config["hidden_act"].reject("the name of the experts' activation");
  const std::string keyword = name.keyword();
  try {
    return parse_activation(keyword);
  } catch (const Error& error) {
    fail("{}: {}", name.place(), error.what());
  }
}

float parameter(const Json& value, float fallback, bool may_be_zero) {
  const double number = value.number(fallback);
  const bool usable =
      number >= std::numeric_limits<float>::min() && number <= std::numeric_limits<float>::max();
  if (number == 0 ? !may_be_zero : !usable) value.reject("a finite number above 0");
  return static_cast<float>(number);
}

}  // namespace

Activation expert_activation(const Json& config) {
  refuse_other_functions(config);
  Activation activation = named_activation(config);
  if (config["model_type"].keyword() == "deepseek_v4") activation.limit = 10;
  activation.limit = parameter(config["swiglu_limit"], activation.limit, true);
  activation.alpha = parameter(config["swiglu_alpha"], activation.alpha, false);
  if (activation.kind == Activation::Kind::Situ) {
    activation.beta = parameter(config["activation_situ_beta"], 0, false);
    activation.linear_beta = parameter(config["activation_situ_linear_beta"], 0, true);
  }
  return activation;
}

bool weighs_expert_inputs(const Json& config) {
  return config["model_type"].keyword().starts_with("llama4");
}

int64_t declared_experts(const Json& config) {
  // A config may keep its parent class's default under one of these, or list a count per layer.
  int64_t fewest = 0;
  for (const std::string_view key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    for (const Json& value : config[key].items()) {
      const int64_t count = value.integer(0);
      if (count > 0) fewest = fewest == 0 ? count : std::min(fewest, count);
    }
  }
  return fewest;
}

}  // namespace sprat::checkpoint
