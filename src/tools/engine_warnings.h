#pragma once

#include <string>
#include <vector>

#include "tools/scheme_plan.h"

namespace sprat::tools {

/// Says where transformers would misread a sound output. It joins each layer's experts into stacks
/// as it loads them, with a decompression of its own that knows only some cases.
std::vector<std::string> engine_warnings(const Inventory& model, const SchemePlan& plan);

}  // namespace sprat::tools
