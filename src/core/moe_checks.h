#pragma once

// What the mixture-of-experts layer, the router and their references ask of their arguments.

#include <span>
#include <string>

#include "core/call_checks.h"
#include "sprat/moe.h"
#include "sprat/router.h"

namespace sprat {

/// Throws for a parameter with which the function makes no sense.
void check_activation(const Activation& activation);

/// Throws unless the expert's weights and biases fit each other.
void check_expert(const Expert& expert);

/// Throws unless the experts have one shape, and a gate exactly if the activation does.
void check_experts(std::span<const Expert> experts, const Activation& activation);

/// What errors call a layer: "mlp.experts" if its first expert is "mlp.experts.0".
std::string layer_name(std::span<const Expert> experts);

void check_top_k(std::string_view name, int64_t top_k);

void check_routing(const CallChecks& call, const Routing& routing, int64_t tokens);

/// Throws unless a router with these options can choose `top_k` experts for each row.
void check_router(const CallChecks& call, const ConstMatrixView& logits,
                  const RouterOptions& options, int64_t top_k);

}  // namespace sprat
