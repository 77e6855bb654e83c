#pragma once

// Where the GPU's layout has the bits of a word's eight E2M1 codes.
//
// A bf16 with a code's sign in bit 15 and its magnitude in bits 8 to 6 is the code's value over
// 2^126. The two codes of fragment register 0 lie in those bits, and those of registers 1 and 2
// come there by rotating the word 3 and 6 bits to the right. That leaves bits 4, 3, 1 and 0 of each
// half for register 3: they hold magnitude bit 1, magnitude bit 0, the sign and magnitude bit 2, so
// that one multiplication brings them all into place without a carry.

#include <cstdint>

#include "core/arithmetic.h"

namespace sprat::cuda {

inline constexpr uint32_t kE2m1Fields = 0x81C081C0;
inline constexpr int kE2m1Rotation = 3;
inline constexpr uint32_t kE2m1Leftovers = 0x001B001B;
inline constexpr uint32_t kE2m1LeftoverShifts = 1 << 14 | 1 << 8 | 1 << 3;

/// Register i's codes, in the fields of two bf16.
SPRAT_INLINE uint32_t e2m1_fields(uint32_t word, int i) {
  if (i == 3) return (word & kE2m1Leftovers) * kE2m1LeftoverShifts & kE2m1Fields;
  const int turn = i * kE2m1Rotation;
  return (i == 0 ? word : word >> turn | word << (32 - turn)) & kE2m1Fields;
}

/// From a word, or a vector of words, that has register i's codes in nibbles i and i + 4.
template <class Word>
SPRAT_INLINE Word spread_e2m1(Word nibbles) {
  const auto fields = [&](int i) -> Word {
    return (nibbles >> 4 * i & 0x00070007) << 6 | (nibbles >> 4 * i & 0x00080008) << 12;
  };
  const auto rotated = [](Word word, int turn) -> Word {
    return word << turn | word >> (32 - turn);
  };
  return fields(0) | rotated(fields(1), kE2m1Rotation) | rotated(fields(2), 2 * kE2m1Rotation) |
         (nibbles >> 9 & 0x00180018) | (nibbles >> 14 & 0x00030003);
}

/// The inverse of `spread_e2m1`.
SPRAT_INLINE uint32_t gather_e2m1(uint32_t word) {
  uint32_t nibbles = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t fields = e2m1_fields(word, i);
    nibbles |= ((fields >> 6 & 0x00070007) | (fields >> 12 & 0x00080008)) << 4 * i;
  }
  return nibbles;
}

}  // namespace sprat::cuda
