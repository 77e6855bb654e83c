#pragma once

#include <string>
#include <string_view>

#include "tools/scheme_plan.h"

namespace sprat::tools {

/// compressed-tensors' name for the way that it stores a scheme's codes.
std::string_view format_of(const Scheme& scheme);

/// The model's config.json, with the plan's `quantization_config` in place of any that it had.
std::string output_config(const Inventory& model, const SchemePlan& plan);

}  // namespace sprat::tools
