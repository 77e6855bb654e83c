#pragma once

#include <vector>

#include "tools/piece.h"
#include "tools/scheme_plan.h"

namespace sprat::tools {

/// All tensors of the new checkpoint, in natural order. They refer to `model`, and read nothing of
/// it but biases until they are written.
std::vector<Piece> plan_pieces(const Inventory& model, const SchemePlan& plan);

}  // namespace sprat::tools
