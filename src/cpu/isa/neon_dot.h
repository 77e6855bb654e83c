#pragma once

// NEON with the dot products of Armv8.2, whose operands are both signed.

#include "cpu/isa/neon.h"

namespace sprat::cpu {

/// For weights below 128, which are the same as signed bytes.
struct NeonDot : Neon {
  static constexpr const char* kName = "neon_dot";
  static constexpr int kByteColumns = (1 << 24) - 1;

  SPRAT_INLINE static Words dot_bytes(Words sums, Words weights, Words inputs) {
    return reinterpret_cast<Words>(vdotq_s32(reinterpret_cast<int32x4_t>(sums),
                                             reinterpret_cast<int8x16_t>(weights),
                                             reinterpret_cast<int8x16_t>(inputs)));
  }
};

/// For any weights: w x = (w - 128) x - (-128) x. A tile finds the second term once for all rows.
struct NeonDotUnsigned : NeonDot {
  SPRAT_INLINE static Words dot_bytes(Words sums, Words weights, Words inputs) {
    const Words signs = splat(0x80808080U);
    return pin(NeonDot::dot_bytes(sums, weights ^ signs, inputs) -
               NeonDot::dot_bytes(Words{}, signs, inputs));
  }
};

}  // namespace sprat::cpu
