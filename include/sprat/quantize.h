#pragma once

#include <string_view>

#include "sprat/executor.h"
#include "sprat/tensor.h"
#include "sprat/weight.h"

namespace sprat {

/// The scheme of that name: "int4-g128" (2, 3, 4 or 8 bits; any group that is a multiple of 16),
/// "w8a8", "fp8", "fp8-weight-only", "fp8-g128", "fp8-block", "w4afp8", "nvfp4" or "mxfp4".
/// Throws for any other.
Scheme parse_scheme(std::string_view name);

/// Rounds a matrix of fp32, fp16 or bf16 to the nearest codes of a scheme that `parse_scheme`
/// knows, as compressed-tensors does. Scales have the matrix's type unless the scheme fixes one.
/// The result owns its memory. Throws if a value is NaN or infinite.
Weight quantize(const Tensor& matrix, std::string_view scheme,
                Executor& executor = openmp_executor());

}  // namespace sprat
