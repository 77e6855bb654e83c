#pragma once

// Any CPU: no intrinsics, only what the compiler makes of 16-byte vectors. The comments here define
// what each instruction set provides.

#include "core/small_floats.h"
#include "cpu/isa/vectors.h"

namespace sprat::cpu {

struct Scalar : Vectors<16> {
  static constexpr const char* kName = "scalar";
  static constexpr int kRegisters = 16;
  /// The most tokens in a tile that decodes weights, and in one that does not.
  static constexpr int kDecodingTokens = 2;
  static constexpr int kTileTokens = 4;
  /// How many columns of weights up to 1 `dot_bytes` can sum; 0 if there is no `dot_bytes`.
  static constexpr int kByteColumns = 0;

  /// Puts a value in a register and hides its origin from the optimizer, where that helps.
  template <class Vector>
  SPRAT_INLINE static Vector pin(Vector vector) {
    return vector;
  }

  /// Adds the products of each lane's two int16 pairs.
  SPRAT_INLINE static Words dot_shorts(Words sums, Words weights, Words inputs) {
    const auto a = reinterpret_cast<Shorts>(weights);
    const auto b = reinterpret_cast<Shorts>(inputs);
    int32_t products[2 * kLanes];
    for (int i = 0; i < 2 * kLanes; ++i) products[i] = a[i] * b[i];
    const auto low = load_unaligned<Words>(products);
    const auto high = load_unaligned<Words>(products + kLanes);
    return sums + __builtin_shufflevector(low, high, 0, 2, 4, 6) +
           __builtin_shufflevector(low, high, 1, 3, 5, 7);
  }

  SPRAT_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

  /// Replaces each byte, which is below 16, by that entry of the table.
  SPRAT_INLINE static Words look_up(const uint8_t* table, Words indices) {
    const auto entries = [&](uint32_t word) {
      return table[word & 15] | table[word >> 8 & 15] << 8 | table[word >> 16 & 15] << 16 |
             uint32_t{table[word >> 24]} << 24;
    };
    return Words{entries(indices[0]), entries(indices[1]), entries(indices[2]),
                 entries(indices[3])};
  }

  /// Moves the 16-bit halves of all lanes to wherever `widen_f16` wants them.
  SPRAT_INLINE static Words sort_halves(Words pairs) { return pairs; }

  /// What was the low (0) or high (1) half of each lane before `sort_halves`, read as fp16.
  SPRAT_INLINE static Floats widen_f16(Words pairs, int half) {
    const Words codes = half == 0 ? pairs << 16 : pairs;
    const auto magnitude = reinterpret_cast<Ints>(codes >> 3 & 0x0FFFE000);
    const Ints normal = magnitude + ((127 - 15) << 23);
    const auto subnormal =
        reinterpret_cast<Ints>(__builtin_convertvector(magnitude, Floats) * 0x1p-37F);
    const Ints bits =
        (magnitude < 1 << 23 ? subnormal : normal) | ((magnitude >= 31 << 23) & 0x7F800000);
    return reinterpret_cast<Floats>(reinterpret_cast<Words>(bits) | (codes & 0x80000000));
  }

  // Loads that widen adjacent elements to a lane each, and stores that narrow them.

  SPRAT_INLINE static Words load_u8(const void* source) { return widen<uint8_t>(source); }
  SPRAT_INLINE static Words load_u16(const void* source) { return widen<uint16_t>(source); }
  SPRAT_INLINE static Floats load_f16(const void* source) { return widen_f16(load_u16(source), 0); }
  SPRAT_INLINE static Floats load_e4m3(const void* source) {
    const Words codes = load_u8(source);
    return widen_f16((codes + (codes & 0x80)) << 7, 0) * 256;
  }

  SPRAT_INLINE static void store_u16(Words words, void* out) {
    store(__builtin_convertvector(words, VectorOf<uint16_t, 2 * kLanes>::Type), out);
  }
  SPRAT_INLINE static void store_f16(Floats values, void* out) {
    uint16_t codes[kLanes];
    for (int i = 0; i < kLanes; ++i) codes[i] = float_to_f16(values[i]);
    memcpy(out, codes, sizeof(codes));
  }

 private:
  template <class Element>
  SPRAT_INLINE static Words widen(const void* source) {
    using Narrow = typename VectorOf<Element, sizeof(Element) * kLanes>::Type;
    return __builtin_convertvector(load_unaligned<Narrow>(source), Words);
  }
};

}  // namespace sprat::cpu
