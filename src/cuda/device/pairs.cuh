#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/arithmetic.h"
#include "cuda/device/ptx.cuh"

namespace sprat::cuda {

/// Arithmetic on a word that holds two 16-bit floats.
template <Operand kOperand>
struct Pair {
  static_assert(size_of(kOperand) == 2);
  static constexpr bool kIsBf16 = kOperand == Operand::BF16;
  static constexpr int kMantissaBits = kIsBf16 ? 7 : 10;
  static constexpr int kBias = kIsBf16 ? 127 : 15;
  using Native = std::conditional_t<kIsBf16, __nv_bfloat162, __half2>;

  static constexpr uint32_t powers_of_two(int low, int high) {
    return (static_cast<uint32_t>(low + kBias) | static_cast<uint32_t>(high + kBias) << 16)
           << kMantissaBits;
  }
  /// 2^exponent in both halves.
  static constexpr uint32_t power_of_two(int exponent) { return powers_of_two(exponent, exponent); }

  static SPRAT_DEVICE uint32_t from_floats(float low, float high) {
    if constexpr (kIsBf16) {
      return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
    } else {
      return bits_as<uint32_t>(__floats2half2_rn(low, high));
    }
  }

  static SPRAT_DEVICE float2 to_floats(uint32_t pair) {
    if constexpr (kIsBf16) {
      return __bfloat1622float2(native(pair));
    } else {
      return __half22float2(native(pair));
    }
  }

  static SPRAT_DEVICE uint32_t subtract(uint32_t a, uint32_t b) {
    return bits_as<uint32_t>(__hsub2(native(a), native(b)));
  }

  static SPRAT_DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
    return bits_as<uint32_t>(__hmul2(native(a), native(b)));
  }

  static SPRAT_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
    return bits_as<uint32_t>(__hfma2(native(a), native(b), native(c)));
  }

  /// One half in both. The instruction that uses it does this for free.
  static SPRAT_DEVICE uint32_t both(uint32_t pair, int half) {
    const Native halves = native(pair);
    return bits_as<uint32_t>(half == 0 ? Native{halves.x, halves.x} : Native{halves.y, halves.y});
  }

  /// NaN if either is.
  static SPRAT_DEVICE uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
    return bits_as<uint32_t>(__hmax2_nan(__habs2(native(a)), __habs2(native(b))));
  }

 private:
  static SPRAT_DEVICE Native native(uint32_t pair) { return reinterpret_cast<const Native&>(pair); }
};

}  // namespace sprat::cuda
