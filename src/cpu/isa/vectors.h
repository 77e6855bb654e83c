#pragma once

// What every instruction set gets from the compiler's vector extensions. Arithmetic on these types
// is written with operators; a header in this folder adds only what operators cannot say.

#include <cstdint>
#include <utility>

#include "core/arithmetic.h"

namespace sprat::cpu {

template <class Lane, int kBytes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): g++ drops the attribute from a dependent alias
  typedef Lane Type __attribute__((vector_size(kBytes)));
};

template <int kBytes>
struct Vectors {
  using Words = typename VectorOf<uint32_t, kBytes>::Type;
  using Ints = typename VectorOf<int32_t, kBytes>::Type;
  using Floats = typename VectorOf<float, kBytes>::Type;
  using Halves = typename VectorOf<uint16_t, kBytes>::Type;
  using Shorts = typename VectorOf<int16_t, kBytes>::Type;

  static constexpr int kLanes = kBytes / 4;
  /// Whether `dot_bytes` keeps two sums in a lane, which `finish_bytes` then adds.
  static constexpr bool kSplitsByteSums = false;

  /// Subtracting 0 keeps every value, -0 included, so it compiles to a bare broadcast.
  SPRAT_INLINE static Floats splat(float value) { return value - Floats{}; }
  SPRAT_INLINE static Words splat(uint32_t value) { return value - Words{}; }

  template <class Vector>
  SPRAT_INLINE static void store(Vector vector, void* out) {
    memcpy(out, &vector, sizeof(Vector));
  }

  SPRAT_INLINE static Floats to_floats(Words integers) {
    return __builtin_convertvector(reinterpret_cast<Ints>(integers), Floats);
  }

  template <class Vector>
  SPRAT_INLINE static Vector max(Vector a, Vector b) {
    return a > b ? a : b;
  }

  SPRAT_INLINE static uint32_t largest_lane(Words words) { return fold<true>(words); }
  SPRAT_INLINE static uint32_t sum_of_lanes(Words words) { return fold<false>(words); }

  /// Orders each four lanes 0, 2, 1, 3.
  SPRAT_INLINE static Words interleave(Words words) { return interleave(words, Lanes{}); }

 private:
  using Lanes = std::make_integer_sequence<int, kLanes>;

  template <int... kLane>
  SPRAT_INLINE static Words interleave(Words words, std::integer_sequence<int, kLane...> /*all*/) {
    return __builtin_shufflevector(words, words,
                                   ((kLane & ~3) | (kLane & 1) << 1 | (kLane & 2) >> 1)...);
  }

  template <int kDistance, int... kLane>
  SPRAT_INLINE static Words exchange(Words words, std::integer_sequence<int, kLane...> /*all*/) {
    return __builtin_shufflevector(words, words, (kLane ^ kDistance)...);
  }

  template <bool kMax, int kDistance = kLanes / 2>
  SPRAT_INLINE static uint32_t fold(Words words) {
    if constexpr (kDistance == 0) {
      return words[0];
    } else {
      const Words other = exchange<kDistance>(words, Lanes{});
      return fold<kMax, kDistance / 2>(kMax ? max(words, other) : words + other);
    }
  }
};

}  // namespace sprat::cpu
