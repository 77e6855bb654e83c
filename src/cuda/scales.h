#pragma once

// How the GPU's layout stores a run's scale, once its row's power of two is divided out.

#include <cstddef>

#include "core/small_floats.h"
#include "cuda/layout.h"

namespace sprat::cuda {

SPRAT_INLINE float load_scale(const std::byte* stored, DType type) {
  switch (type) {
    case DType::F16: return f16_to_float(load_unaligned<uint16_t>(stored));
    case DType::E4M3:
      return Minifloat<4, 3>::decode(load_unaligned<uint8_t>(stored) & 0x7F) / kE4m3ScaleFactor;
    case DType::E8M0: return bits_as<float>(uint32_t{load_unaligned<uint8_t>(stored)} << 23);
    default: return load_unaligned<float>(stored);
  }
}

/// Returns whether a kernel will read back the same value.
SPRAT_INLINE bool store_scale(float scale, DType type, std::byte* out) {
  const auto store = [out](auto code) { memcpy(out, &code, sizeof(code)); };
  switch (type) {
    case DType::F16: store(float_to_f16(scale)); break;
    case DType::E4M3:  // Unsigned, and with no NaN, so its codes reach 480.
      store(static_cast<uint8_t>(Minifloat<4, 3>::encode(scale * kE4m3ScaleFactor, 480) & 0x7F));
      break;
    case DType::E8M0: store(float_to_e8m0(scale)); break;
    default: store(scale); return true;
  }
  return load_scale(out, type) == scale;
}

}  // namespace sprat::cuda
