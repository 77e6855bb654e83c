#pragma once

// What BF16 and VBMI add to AVX-512.

#include "cpu/isa/avx512.h"

namespace sprat::cpu {

struct Avx512Bf16 : Avx512 {
  static constexpr int kDecodingTokens = 4;

  /// Adds the products of each lane's two bf16 pairs.
  SPRAT_INLINE static Floats dot_bf16(Floats sums, Words weights, Words inputs) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(weights),
                            reinterpret_cast<__m512bh>(inputs));
  }

  /// Replaces each byte by the table's entry for its low seven bits.
  SPRAT_INLINE static Words look_up_128(const uint8_t* table, Words indices) {
    return words(_mm512_permutex2var_epi8(load_unaligned<__m512i>(table), raw(indices),
                                          load_unaligned<__m512i>(table + 64)));
  }
};

}  // namespace sprat::cpu
