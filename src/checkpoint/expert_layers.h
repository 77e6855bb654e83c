#pragma once

// Finding and reading whole layers of routed experts, however they are named and stored.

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

}  // namespace sprat::checkpoint
