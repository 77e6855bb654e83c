#pragma once

#include <cstdint>

#include "sprat/dtype.h"

namespace sprat {

/// Whether `to_floats` and `from_floats` take this type.
constexpr bool is_convertible(DType dtype) {
  return is_activation_type(dtype) || dtype == DType::E4M3 || dtype == DType::E8M0;
}

/// Widens `count` elements, which lie `stride` elements apart at any alignment.
void to_floats(const void* source, DType dtype, int64_t count, float* out, int64_t stride = 1);

/// Narrows `count` values. E8M0 takes only powers of two.
void from_floats(const float* values, int64_t count, DType dtype, void* out);

}  // namespace sprat
