#pragma once

// NEON with I8MM, which has a dot product of unsigned by signed bytes.

#include "cpu/isa/neon.h"

namespace sprat::cpu {

struct NeonI8mm : Neon {
  static constexpr const char* kName = "neon_i8mm";
  static constexpr int kByteColumns = (1 << 24) - 1;

  SPRAT_INLINE static Words dot_bytes(Words sums, Words weights, Words inputs) {
    return reinterpret_cast<Words>(vusdotq_s32(reinterpret_cast<int32x4_t>(sums),
                                               reinterpret_cast<uint8x16_t>(weights),
                                               reinterpret_cast<int8x16_t>(inputs)));
  }
};

}  // namespace sprat::cpu
