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

  /// 2^exponent in both halves.
  static constexpr uint32_t power_of_two(int exponent) {
    return 0x10001U * ((exponent + kBias) << kMantissaBits);
  }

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

 private:
  static SPRAT_DEVICE Native native(uint32_t pair) { return reinterpret_cast<const Native&>(pair); }
};

}  // namespace sprat::cuda
