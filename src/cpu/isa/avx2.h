#pragma once

// AVX2 with FMA and F16C. scalar.h says what each member means.

#include <immintrin.h>

#include "cpu/isa/vectors.h"

namespace sprat::cpu {

struct Avx2 : Vectors<32> {
  static constexpr const char* kName = "avx2";
  static constexpr int kRegisters = 16;
  static constexpr int kDecodingTokens = 4;
  static constexpr int kTileTokens = 6;
  /// `dot_bytes` sums in 16 bits: half of the columns, times inputs up to 128, stay below 2^15.
  /// That suits 4-bit codes. Two products of 8-bit codes would already saturate.
  static constexpr int kByteColumns = 511;
  static constexpr bool kSplitsByteSums = true;

  template <class Vector>
  SPRAT_INLINE static Vector pin(Vector vector) {
    asm("" : "+v"(vector));
    return vector;
  }

  // Pinning stops the compiler from regrouping a chain of sums into a tree that spills.

  /// Adds the products of each lane's four unsigned weights and signed inputs, in whatever form
  /// `finish_bytes` turns into one integer.
  SPRAT_INLINE static Words dot_bytes(Words sums, Words weights, Words inputs) {
    const auto products = reinterpret_cast<Halves>(_mm256_maddubs_epi16(raw(weights), raw(inputs)));
    return pin(reinterpret_cast<Words>(reinterpret_cast<Halves>(sums) + products));
  }
  SPRAT_INLINE static Words finish_bytes(Words sums) {
    return words(_mm256_madd_epi16(raw(sums), _mm256_set1_epi16(1)));
  }

  SPRAT_INLINE static Words dot_shorts(Words sums, Words weights, Words inputs) {
    return pin(sums + words(_mm256_madd_epi16(raw(weights), raw(inputs))));
  }

  SPRAT_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
  }

  SPRAT_INLINE static Words look_up(const uint8_t* table, Words indices) {
    const __m256i entries = _mm256_broadcastsi128_si256(load_unaligned<__m128i>(table));
    return words(_mm256_shuffle_epi8(entries, raw(indices)));
  }

  /// The lanes' low halves, then their high halves.
  SPRAT_INLINE static Words sort_halves(Words pairs) {
    const __m256i order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    return words(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(raw(pairs), order), 0b11'01'10'00));
  }
  SPRAT_INLINE static Floats widen_f16(Words sorted, int half) {
    return _mm256_cvtph_ps(half == 0 ? _mm256_castsi256_si128(raw(sorted))
                                     : _mm256_extracti128_si256(raw(sorted), 1));
  }

  SPRAT_INLINE static Words load_u8(const void* source) {
    return words(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
  }
  SPRAT_INLINE static Words load_u16(const void* source) {
    return words(_mm256_cvtepu16_epi32(load_unaligned<__m128i>(source)));
  }
  SPRAT_INLINE static Floats load_f16(const void* source) {
    return _mm256_cvtph_ps(load_unaligned<__m128i>(source));
  }
  /// Goes through fp16, as `E4m3ToF32` does.
  SPRAT_INLINE static Floats load_e4m3(const void* source) {
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(source)), 7);
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted)) * 256;
  }

  SPRAT_INLINE static void store_u8(Words values, void* out) {
    const __m128i halves = _mm256_castsi256_si128(raw(sort_halves(values & 0xFF)));
    _mm_storeu_si64(out, _mm_packus_epi16(halves, halves));
  }
  SPRAT_INLINE static void store_u16(Words values, void* out) {
    store(_mm256_castsi256_si128(raw(sort_halves(values))), out);
  }
  SPRAT_INLINE static void store_f16(Floats values, void* out) {
    store(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), out);
  }

 private:
  SPRAT_INLINE static __m256i raw(Words vector) { return reinterpret_cast<__m256i>(vector); }
  SPRAT_INLINE static Words words(__m256i vector) { return reinterpret_cast<Words>(vector); }
};

}  // namespace sprat::cpu
