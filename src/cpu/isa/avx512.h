#pragma once

// AVX-512 F, BW, DQ, VL and VNNI. scalar.h and avx2.h say what each member means.

// g++ 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/isa/vectors.h"

namespace sprat::cpu {

struct Avx512 : Vectors<64> {
  static constexpr const char* kName = "avx512";
  static constexpr int kRegisters = 32;
  static constexpr int kDecodingTokens = 5;
  static constexpr int kTileTokens = 6;
  static constexpr int kByteColumns = (1 << 24) - 1;

  template <class Vector>
  SPRAT_INLINE static Vector pin(Vector vector) {
    asm("" : "+v"(vector));
    return vector;
  }

  // With the intrinsics' own type, g++ 12 copies or spills each sum around these instructions.

  SPRAT_INLINE static Words dot_bytes(Words sums, Words weights, Words inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }

  SPRAT_INLINE static Words dot_shorts(Words sums, Words weights, Words inputs) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }

  SPRAT_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
  }

  SPRAT_INLINE static Words look_up(const uint8_t* table, Words indices) {
    const __m512i entries = _mm512_broadcast_i32x4(load_unaligned<__m128i>(table));
    return words(_mm512_shuffle_epi8(entries, raw(indices)));
  }

  /// Replaces each half of a lane by the table's entry for its low five bits.
  SPRAT_INLINE static Words look_up_halves(const uint16_t* table, Words indices) {
    return words(_mm512_permutexvar_epi16(raw(indices), load_unaligned<__m512i>(table)));
  }

  SPRAT_INLINE static Words sort_halves(Words pairs) {
    constexpr Halves kLowThenHigh = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                     1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    return words(_mm512_permutexvar_epi16(reinterpret_cast<__m512i>(kLowThenHigh), raw(pairs)));
  }
  SPRAT_INLINE static Floats widen_f16(Words sorted, int half) {
    return _mm512_cvtph_ps(half == 0 ? _mm512_castsi512_si256(raw(sorted))
                                     : _mm512_extracti64x4_epi64(raw(sorted), 1));
  }

  SPRAT_INLINE static Words load_u8(const void* source) {
    return words(_mm512_cvtepu8_epi32(load_unaligned<__m128i>(source)));
  }
  SPRAT_INLINE static Words load_u16(const void* source) {
    return words(_mm512_cvtepu16_epi32(load_unaligned<__m256i>(source)));
  }
  SPRAT_INLINE static Floats load_f16(const void* source) {
    return _mm512_cvtph_ps(load_unaligned<__m256i>(source));
  }
  SPRAT_INLINE static Floats load_e4m3(const void* source) {
    const __m256i shifted =
        _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_unaligned<__m128i>(source)), 7);
    return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted)) * 256;
  }

  SPRAT_INLINE static void store_u8(Words values, void* out) {
    store(_mm512_cvtepi32_epi8(raw(values)), out);
  }
  SPRAT_INLINE static void store_u16(Words values, void* out) {
    store(_mm512_cvtepi32_epi16(raw(values)), out);
  }
  SPRAT_INLINE static void store_f16(Floats values, void* out) {
    store(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), out);
  }

 protected:
  SPRAT_INLINE static __m512i raw(Words vector) { return reinterpret_cast<__m512i>(vector); }
  SPRAT_INLINE static Words words(__m512i vector) { return reinterpret_cast<Words>(vector); }
};

}  // namespace sprat::cpu
