#pragma once

#include "sprat/weight.h"

namespace sprat {

/// Throws unless a weight may have this many rows and columns.
void check_extents(std::string_view name, int64_t rows, int64_t columns);

/// Groups in a row of the whole weight.
int64_t group_count(const StoredWeight& weight);

/// Throws unless the description is consistent and its scales are finite. Then drops what says
/// nothing (a group table in natural order, zero points that are all the midpoint) and derives the
/// rest of the scheme, so that equal weights get equal schemes whoever stored them.
StoredWeight validated(StoredWeight weight);

}  // namespace sprat
