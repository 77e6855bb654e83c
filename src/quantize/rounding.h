#pragma once

// The formulas that turn magnitudes into scales and values into codes. They give the bits that
// compressed-tensors gives, which computes in the matrix's own type: each step is done in fp32 and
// then rounded by `in_type`, as torch does it.

#include <algorithm>
#include <cmath>

#include "core/small_floats.h"
#include "sprat/scheme.h"

namespace sprat::rounding {

/// The nearest value of that type.
template <DType kType>
SPRAT_INLINE float in_type(float value) {
  if constexpr (kType == DType::BF16) return bf16_to_float(float_to_bf16(value));
  if constexpr (kType == DType::F16) return f16_to_float(float_to_f16(value));
  return value;
}

/// The scale that maps `magnitude` to half the span of the codes: 7.5 for int4, 448 for E4M3. One
/// that would be 0 becomes the type's epsilon.
template <DType kType>
SPRAT_INLINE float plain_scale(float magnitude, Code code) {
  constexpr int kMantissaBits = kType == DType::BF16 ? 7 : (kType == DType::F16 ? 10 : 23);
  const float half_span = is_integer(code) ? static_cast<float>(midpoint(code)) - 0.5F : kE4m3Max;
  const float scale = in_type<kType>(magnitude / half_span);
  return scale == 0 ? power_of_two(-kMantissaBits) : scale;
}

/// What multiplies NVFP4's group scales, so that the largest is 448.
template <DType kType>
float nvfp4_multiplier(float largest_magnitude) {
  constexpr float kLargestProduct = kE4m3Max * kE2m1Max;
  const float narrow = in_type<kType>(in_type<kType>(1 / largest_magnitude) * kLargestProduct);
  if (std::isfinite(narrow)) return narrow;
  // fp16 overflows for ordinary weights, below 0.042. compressed-tensors then takes 1, which
  // flushes most group scales to 0.
  const float wide = 1 / largest_magnitude * kLargestProduct;
  return std::isfinite(wide) ? wide : 1;
}

template <DType kType>
SPRAT_INLINE float nvfp4_scale(float magnitude, float multiplier) {
  const float scale = multiplier * in_type<kType>(magnitude / kE2m1Max);
  const float stored = e4m3_to_float(float_to_e4m3(scale));
  return stored == 0 ? 0.125F : stored;
}

/// The power of two that brings `magnitude` into [3.5, 7).
template <DType kType>
SPRAT_INLINE float mxfp4_scale(float magnitude) {
  // A quarter carries into the exponent from 1.75 up, and E2M1's largest exponent is 2.
  const int exponent = (bits_as<int32_t>(magnitude) + (1 << 21)) >> 23;
  const float scale = e8m0_to_float(static_cast<uint8_t>(std::clamp(exponent, 2, 254) - 2));
  return in_type<kType>(scale) == 0 ? 1 : scale;
}

/// The unsigned code nearest to `steps`, ties to even, where `zero` is the codes' midpoint.
SPRAT_INLINE uint8_t nearest_integer_code(float steps, float zero) {
  // In a sum with 1.5 * 2^23 the last place is 1, so the adder rounds and leaves the integer in the
  // low bits. `zero` is even and so keeps the ties.
  constexpr float kAnchor = 0x1.8p23F;
  const float raised = steps > -zero ? steps : -zero;
  const float clamped = raised < zero - 1 ? raised : zero - 1;
  return static_cast<uint8_t>(bits_as<uint32_t>(clamped + (kAnchor + zero)));
}

}  // namespace sprat::rounding
