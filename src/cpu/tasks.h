#pragma once

// What the schedules have in common: how much work is worth a thread, and how to cut it.

#include <cstdint>

#include "sprat/tensor.h"

namespace sprat::cpu {

/// Each task that prepares tokens has scratch memory of its own.
inline constexpr int64_t kMostPrepareTasks = 32;
/// Less work than this is done before another thread could start: inputs to prepare, and weights
/// times tokens to multiply.
inline constexpr int64_t kLeastInputsPerThread = 4096;
inline constexpr int64_t kLeastProductsPerThread = int64_t{1} << 18;

/// Part `index` of [0, count), cut evenly into `parts`.
inline Range share_of(int64_t count, int64_t parts, int64_t index) {
  return {count * index / parts, count * (index + 1) / parts};
}

inline const std::byte* row_of(const ConstMatrixView& matrix, int64_t row) {
  return static_cast<const std::byte*>(matrix.data) +
         row * matrix.row_stride * size_of(matrix.dtype);
}

inline std::byte* row_of(const MatrixView& matrix, int64_t row) {
  return static_cast<std::byte*>(matrix.data) + row * matrix.row_stride * size_of(matrix.dtype);
}

}  // namespace sprat::cpu
