#pragma once

// What the language model's part of config.json says of its routed experts.

#include <cstdint>

#include "checkpoint/json.h"
#include "sprat/activation.h"

namespace sprat::checkpoint {

/// Throws if the config names none, or one that sprat does not have.
Activation expert_activation(const Json& config);

/// Whether the routing weight multiplies an expert's input.
bool weighs_expert_inputs(const Json& config);

/// The fewest experts that a layer may have; 0 if the config does not say.
int64_t declared_experts(const Json& config);

}  // namespace sprat::checkpoint
