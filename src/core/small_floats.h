#pragma once

// Conversions between fp32 and the narrow floating-point types. Every narrowing rounds to nearest,
// ties to even. They use selects instead of branches, so loops over them vectorize.

#include <cmath>
#include <cstdint>

#include "core/arithmetic.h"

namespace sprat {

inline constexpr float kE4m3Max = 448;
inline constexpr float kE2m1Max = 6;

/// 2^exponent, for exponents of normal fp32 values.
SPRAT_INLINE float power_of_two(int exponent) {
  return bits_as<float>(static_cast<uint32_t>(exponent + 127) << 23);
}

/// A binary float with a sign bit, subnormals and the usual bias. Infinity and NaN are left to the
/// functions below, since each type spells them differently.
template <int kExponentBits, int kMantissaBits>
struct Minifloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kSignBit = kExponentBits + kMantissaBits;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = static_cast<uint32_t>(127 - kBias) << 23;

  SPRAT_INLINE static float decode(uint32_t code) {
    const uint32_t magnitude = code & ((1U << kSignBit) - 1);
    const float subnormal =
        static_cast<float>(static_cast<int>(magnitude)) * power_of_two(1 - kBias - kMantissaBits);
    const uint32_t normal = (magnitude << kDroppedBits) + kRebias;
    const uint32_t bits = (magnitude >> kMantissaBits) != 0 ? normal : bits_as<uint32_t>(subnormal);
    return bits_as<float>(bits | (code >> kSignBit << 31));
  }

  /// Magnitudes above `limit`, and NaN, become `limit`.
  SPRAT_INLINE static uint32_t encode(float value, float limit) {
    const uint32_t wanted = bits_as<uint32_t>(value) & 0x7FFFFFFF;
    const uint32_t bits = wanted < bits_as<uint32_t>(limit) ? wanted : bits_as<uint32_t>(limit);
    // Adding a float whose last place is one subnormal step makes the adder do the rounding.
    const float anchor = power_of_two(1 - kBias + kDroppedBits);
    const uint32_t subnormal =
        bits_as<uint32_t>(bits_as<float>(bits) + anchor) - bits_as<uint32_t>(anchor);
    const uint32_t tie_breaker = (1U << (kDroppedBits - 1)) - 1 + ((bits >> kDroppedBits) & 1);
    const uint32_t normal = (bits - kRebias + tie_breaker) >> kDroppedBits;
    const uint32_t sign = bits_as<uint32_t>(value) >> 31 << kSignBit;
    return sign | (bits < kRebias + (1U << 23) ? subnormal : normal);
  }
};

SPRAT_INLINE bool is_nan(float value) {
  return (bits_as<uint32_t>(value) & 0x7FFFFFFF) > 0x7F800000;
}

SPRAT_INLINE float bf16_to_float(uint16_t code) {
  return bits_as<float>(static_cast<uint32_t>(code) << 16);
}

SPRAT_INLINE uint16_t float_to_bf16(float value) {
  const auto bits = bits_as<uint32_t>(value);
  return static_cast<uint16_t>(is_nan(value) ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

SPRAT_INLINE float f16_to_float(uint16_t code) {
  const uint32_t not_finite = (code & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
  return bits_as<float>(bits_as<uint32_t>(Minifloat<5, 10>::decode(code)) | not_finite);
}

/// Overflows to infinity, whose code is the one that 65536 would have.
SPRAT_INLINE uint16_t float_to_f16(float value) {
  return static_cast<uint16_t>(Minifloat<5, 10>::encode(value, 65536) |
                               (is_nan(value) ? 0x200 : 0));
}

SPRAT_INLINE bool is_e4m3_nan(uint8_t code) { return (code & 0x7F) == 0x7F; }

SPRAT_INLINE float e4m3_to_float(uint8_t code) {
  const uint32_t nan = is_e4m3_nan(code) ? 0x7FC00000 : 0;
  return bits_as<float>(bits_as<uint32_t>(Minifloat<4, 3>::decode(code)) | nan);
}

/// Saturates at 448.
SPRAT_INLINE uint8_t float_to_e4m3(float value) {
  return static_cast<uint8_t>(Minifloat<4, 3>::encode(value, kE4m3Max) | (is_nan(value) ? 1 : 0));
}

SPRAT_INLINE float e2m1_to_float(uint8_t code) { return Minifloat<2, 1>::decode(code); }

/// Saturates at 6. The type has no NaN.
SPRAT_INLINE uint8_t float_to_e2m1(float value) {
  return static_cast<uint8_t>(Minifloat<2, 1>::encode(value, kE2m1Max));
}

/// 2^(code - 127). Code 0 is subnormal in fp32 and code 255 is NaN; both need the same extra bit.
SPRAT_INLINE float e8m0_to_float(uint8_t code) {
  const uint32_t top_mantissa_bit = code == 0 || code == 255 ? 0x400000 : 0;
  return bits_as<float>(static_cast<uint32_t>(code) << 23 | top_mantissa_bit);
}

/// The inverse of `e8m0_to_float`, for a power of two.
SPRAT_INLINE uint8_t float_to_e8m0(float power) {
  return static_cast<uint8_t>(bits_as<uint32_t>(power) >> 23);
}

}  // namespace sprat
