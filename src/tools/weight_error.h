#pragma once

#include "sprat/verify.h"
#include "tools/applied_values.h"
#include "tools/pacer.h"

namespace sprat::tools {

/// Times that `weight_error` reads each matrix.
inline constexpr int kComparingPasses = 2;

struct Comparison {
  WeightError errors;
  double norm_ratio = 1;  ///< The found matrix's L2 norm over the original's.
};

/// Throws if the shapes differ. Each pass advances `pacer` by the original's stored bytes.
Comparison weight_error(const AppliedMatrix& found, const AppliedMatrix& original, Pacer& pacer);

}  // namespace sprat::tools
