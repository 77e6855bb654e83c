#pragma once

// Finding and reading whole layers of routed experts, however they are named and stored.

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/catalog.h"
#include "sprat/checkpoint.h"

namespace sprat::checkpoint {

/// These are as `expert_layers`, `experts` and `expert_contents` of `Checkpoint`.
std::vector<std::string> find_expert_layers(const TensorTable& tensors);
ExpertLayer read_expert_layer(const Catalog& catalog, std::string_view prefix);
ExpertContents list_expert_layer(const Catalog& catalog, std::string_view prefix);

/// The modules of each stored expert: gate, up and down, with an empty name for one that it lacks.
std::vector<std::array<std::string, 3>> name_experts(const Catalog& catalog,
                                                     std::string_view prefix);

/// Throws for what `read_expert_layer` refuses from names alone, and returns the activation.
Activation check_expert_layer(const Catalog& catalog, std::string_view prefix);

}  // namespace sprat::checkpoint
