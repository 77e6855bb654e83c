#pragma once

// Values that no sound model has.

#include "tools/inventory.h"

namespace sprat::tools {

/// Throws for NaN among these elements, and for infinity in a weight or bias. Buffers such as masks
/// and clipping bounds may be infinite on purpose.
void check_values(const Tensor& tensor, Range elements);

/// Throws if the whole matrix is zero, as in a file that was allocated and never filled. Gates and
/// small tables may rightly be. Of a sound matrix it reads only the first rows.
void check_is_filled(const Weight& weight, Role role = Role::Linear);

}  // namespace sprat::tools
