#pragma once

#include <vector>

#include "sprat/weight.h"

namespace sprat::tools {

/// The matrix that a layer multiplies its raw input by, with `input_scales` folded in; or its
/// transpose.
struct AppliedMatrix {
  Weight weight;
  bool transposed = false;

  int64_t rows() const { return transposed ? weight.columns() : weight.rows(); }
  int64_t columns() const { return transposed ? weight.rows() : weight.columns(); }

  /// These rows, row-major, on the calling thread. Throws if a value is NaN or infinite.
  std::vector<float> read(Range band) const;
};

}  // namespace sprat::tools
