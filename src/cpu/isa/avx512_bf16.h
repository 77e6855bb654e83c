#pragma once

// What BF16 and VBMI add to AVX-512.

#include "cpu/isa/avx512.h"

namespace sprat::cpu {

struct Avx512Bf16 : Avx512 {
  /// Adds the products of each lane's two bf16 pairs.
  SPRAT_INLINE static Floats dot_bf16(Floats sums, Words weights, Words inputs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }

  /// Rounds two vectors into the low and the high halves of each lane.
  SPRAT_INLINE static Words pair_as_bf16(Floats low, Floats high) {
    constexpr Halves kAlternate = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                   8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const auto rounded = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(high, low));
    return words(_mm512_permutexvar_epi16(reinterpret_cast<__m512i>(kAlternate), rounded));
  }

  /// The table's entry for the low four bits of each lane.
  SPRAT_INLINE static Floats look_up_floats(const float* table, Words indices) {
    return _mm512_permutexvar_ps(raw(indices), load_unaligned<__m512>(table));
  }

  /// Replaces each byte by the table's entry for its low seven bits.
  SPRAT_INLINE static Words look_up_128(const uint8_t* table, Words indices) {
    return words(_mm512_permutex2var_epi8(load_unaligned<__m512i>(table), raw(indices),
                                          load_unaligned<__m512i>(table + 64)));
  }

  // Each makes pairs of one piece of `low` and the same piece of `high`.

  SPRAT_INLINE static Words pair_even_bytes(Words low, Words high) {
    return swap_in<1>(low, 0xAAAA'AAAA'AAAA'AAAA, high);
  }
  SPRAT_INLINE static Words pair_odd_bytes(Words low, Words high) {
    return swap_in<1>(high, 0x5555'5555'5555'5555, low);
  }
  SPRAT_INLINE static Words pair_high_halves(Words low, Words high) {
    return swap_in<2>(high, 0x3333'3333'3333'3333, low);
  }

 private:
  /// Replaces each byte i of `kept` that `mask` has by byte i ^ `kDistance` of `other`.
  template <uint32_t kDistance>
  SPRAT_INLINE static Words swap_in(Words kept, uint64_t mask, Words other) {
    const __m512i in_order = _mm512_set4_epi32(0x0F0E0D0C, 0x0B0A0908, 0x07060504, 0x03020100);
    return words(_mm512_mask_shuffle_epi8(raw(kept), mask, raw(other),
                                          raw(words(in_order) ^ kDistance * 0x01010101)));
  }
};

}  // namespace sprat::cpu
