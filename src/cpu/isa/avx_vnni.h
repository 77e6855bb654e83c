#pragma once

// AVX2 with the dot products of VNNI. scalar.h and avx2.h say what each member means.

#include "cpu/isa/avx2.h"

namespace sprat::cpu {

struct AvxVnni : Avx2 {
  static constexpr const char* kName = "avx_vnni";
  static constexpr int kByteColumns = (1 << 24) - 1;
  static constexpr bool kSplitsByteSums = false;

  // Without the prefix, the assembler would choose AVX-512's encoding.

  SPRAT_INLINE static Words dot_bytes(Words sums, Words weights, Words inputs) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
    return sums;
  }

  SPRAT_INLINE static Words dot_shorts(Words sums, Words weights, Words inputs) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
    return sums;
  }
};

}  // namespace sprat::cpu
