#pragma once

#include "sprat/verify.h"
#include "tools/applied_values.h"
#include "tools/pacer.h"

namespace sprat::tools {

/// Times that `weight_error` reads each matrix.
inline constexpr int kComparingPasses = 2;

/// Throws if the shapes differ. Each pass advances `pacer` by the original's stored bytes.
WeightError weight_error(const AppliedMatrix& found, const AppliedMatrix& original, Pacer& pacer);

}  // namespace sprat::tools
