#pragma once

// How the GPU's layout stores a run's scale, once its row's power of two is divided out.

#include <cstddef>

#include "core/small_floats.h"
#include "cuda/layout.h"

namespace sprat::cuda {

/// An E5M3 scale is stored times 2^this, which brings its row's largest near the top of fp16.
inline constexpr int kE5m3Exponent = 14;

/// A zero byte stands for 0. bf16 kernels take it for 2^-29 of the row's largest scale or less,
/// which fp32 sums do not resolve.
SPRAT_INLINE float load_scale(const std::byte* stored, ScaleType type) {
  switch (type) {
    case ScaleType::F16: return f16_to_float(load_unaligned<uint16_t>(stored));
    case ScaleType::E5M3:
      return f16_to_float(load_unaligned<uint8_t>(stored) << 7) * power_of_two(-kE5m3Exponent);
    case ScaleType::E8M0: return bits_as<float>(uint32_t{load_unaligned<uint8_t>(stored)} << 23);
    default: return load_unaligned<float>(stored);
  }
}

/// Returns whether a kernel will read back the same value.
SPRAT_INLINE bool store_scale(float scale, ScaleType type, std::byte* out) {
  const auto store = [out](auto code) { memcpy(out, &code, sizeof(code)); };
  switch (type) {
    case ScaleType::F16: store(float_to_f16(scale)); break;
    case ScaleType::E5M3: {
      // Rebiased from fp32. Subnormals become 0, and so count as inexact.
      const int code = static_cast<int>(bits_as<uint32_t>(scale) >> 20 & 0x7FF) -
                       ((127 - 15 - kE5m3Exponent) << 3);
      store(static_cast<uint8_t>(code < 8 ? 0 : code));
      break;
    }
    case ScaleType::E8M0: store(float_to_e8m0(scale)); break;
    default: store(scale); return true;
  }
  return load_scale(out, type) == scale;
}

}  // namespace sprat::cuda
