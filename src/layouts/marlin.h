#pragma once

#include <functional>

#include "sprat/executor.h"
#include "sprat/tensor.h"

namespace sprat::layouts {

/// Returns some whole rows of an expert's codes, a byte each. It may keep them in `scratch`.
using BandReader =
    std::function<const uint8_t*(int64_t expert, Range rows, std::vector<uint8_t>& scratch)>;

/// Marlin's codes for a stack of that shape, [..., N, K], which the caller has checked.
Tensor repack_bands(std::vector<int64_t> shape, int bits, const BandReader& read,
                    Executor& executor);

/// Multiplies scales by `factor` and rounds them to fp16 or bf16. Throws if one does not fit.
Tensor kernel_scales(const Tensor& scales, float factor, DType dtype);

}  // namespace sprat::layouts
