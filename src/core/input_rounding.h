#pragma once

// The fp32 formulas that round a layer's input as a checkpoint declares. Every device calls these,
// so all give the same bits. They need IEEE division and no contraction.

#include <cmath>

#include "core/small_floats.h"
#include "sprat/scheme.h"

namespace sprat {

/// How the inputs of one token or group become codes: input ~ (code - zero_point) * scale.
struct InputGrid {
  float scale;
  float zero_point;
};

SPRAT_INLINE float largest_code(InputFormat::Type type) {
  if (type == InputFormat::Type::Int8) return 127;
  return type == InputFormat::Type::E4M3 ? kE4m3Max : kE2m1Max;
}

SPRAT_INLINE float clamp_to_int8(float value) {
  const float raised = value < -128 ? -128 : value;
  return raised > 127 ? 127 : raised;
}

/// The grid for finite inputs in [lowest, highest], a range that includes 0. A token with a NaN or
/// an infinity is the caller's to handle: all of its outputs must be NaN.
SPRAT_INLINE InputGrid input_grid(const InputFormat& format, float lowest, float highest) {
  constexpr float kSmallestSpan = 1e-30F;  // Keeps the scale of an all-zero token above 0.
  if (format.scaling == InputFormat::Scaling::Static) {
    return {format.scale, static_cast<float>(format.zero_point)};
  }
  if (format.asymmetric) {
    const float scale = fmaxf(highest - lowest, kSmallestSpan) / 255;
    return {scale, clamp_to_int8(rintf(-128 - lowest / scale))};
  }
  float magnitude = fmaxf(fmaxf(highest, -lowest), kSmallestSpan);
  if (format.max_magnitude > 0) magnitude = fminf(magnitude, format.max_magnitude);
  const float largest = largest_code(format.type);
  if (format.scale_type == InputFormat::ScaleType::E4M3) {
    return {e4m3_to_float(float_to_e4m3(magnitude / (largest * format.scale))) * format.scale, 0};
  }
  const float scale = magnitude / largest;
  if (format.scale_type == InputFormat::ScaleType::F32) return {scale, 0};
  return {bits_as<float>((bits_as<uint32_t>(scale) + 0x7FFFFF) & 0x7F800000), 0};  // Rounds up.
}

/// The value of the input's code, less the zero point. Times `grid.scale`, it is the rounded input.
SPRAT_INLINE float round_input(InputFormat::Type type, InputGrid grid, float input) {
  const float steps = grid.scale > 0 ? input / grid.scale : 0;  // An E4M3 scale can round to 0.
  if (type == InputFormat::Type::E4M3) return e4m3_to_float(float_to_e4m3(steps));
  if (type == InputFormat::Type::E2M1) return e2m1_to_float(float_to_e2m1(steps));
  return clamp_to_int8(rintf(steps + grid.zero_point)) - grid.zero_point;
}

}  // namespace sprat
