#pragma once

// A decoder turns a vector of words into vectors of operands, exactly and within each lane. A word
// of `kColumns` codes yields as many parts as it takes lanes to hold them. A code's value is
// (operand - kZero) * kFactor. Operands wider than a byte take each four quantized codes in the
// order 0, 2, 1, 3, which needs no shuffle; the inputs are reordered to match.

#include "cpu/kernel_set.h"

namespace sprat::cpu {

/// From how many tokens it is faster to decode a chunk once through memory than in every tile.
/// Shifts and masks mostly run beside the products; look-ups and conversions do not.
inline constexpr int kExpandCheapFrom = 33;
inline constexpr int kExpandCostlyFrom = 7;

inline constexpr float kE2m1Values[16] = {0, 0.5,  1,  1.5,  2,  3,  4,  6,
                                          0, -0.5, -1, -1.5, -2, -3, -4, -6};

/// The lowest bit of a column in a word of 4-bit codes.
SPRAT_INLINE constexpr int nibble_shift(int column) { return column % 4 * 8 + column / 4 * 4; }

/// A part of 16-bit operands holds this column, and the next but one.
SPRAT_INLINE constexpr int first_of_pair(int part) { return part / 2 * 4 + part % 2; }

/// Of a value that fits a bf16.
SPRAT_INLINE constexpr uint16_t bf16_bits(float value) {
  return static_cast<uint16_t>(__builtin_bit_cast(uint32_t, value) >> 16);
}

/// For `look_up_halves`.
struct HalfTable {
  template <class EntryOf>
  consteval explicit HalfTable(EntryOf entry_of) {
    for (int index = 0; index < 32; ++index) entries[index] = entry_of(index);
  }

  uint16_t entries[32] = {};
};

/// Words that are operands already.
template <class Isa, Operand kOperand>
struct Verbatim {
  using Words = typename Isa::Words;
  static constexpr int kColumns = kWordBytes / operand_bytes(kOperand);

  SPRAT_INLINE static Words part(Words words, int /*index*/) { return words; }
};

/// Codes that are small integers: `Bytes::bytes` gives four columns as unsigned bytes. As int16,
/// the even bytes make one part and the odd bytes the next.
template <class Isa, class Bytes, Operand kOperand>
struct IntegerDecoder : Bytes {
  using Words = typename Isa::Words;
  static constexpr int kExpandFrom = kExpandCheapFrom;

  SPRAT_INLINE static Words part(Words words, int index) {
    if constexpr (kOperand == Operand::Int8) return Bytes::bytes(words, index);
    if constexpr (requires { Bytes::shorts(words, index); }) return Bytes::shorts(words, index);
    const Words bytes = Bytes::bytes(words, index / 2);
    if (index % 2 == 0) return bytes & 0x00FF00FF;
    return reinterpret_cast<Words>(reinterpret_cast<typename Isa::Halves>(bytes) >> 8);
  }
};

template <class Isa>
struct Int8Bytes {
  using Words = typename Isa::Words;
  static constexpr int kColumns = 4;
  static constexpr int kZero = 128;
  static constexpr int kLargest = 255;
  static constexpr float kFactor = 1;

  SPRAT_INLINE static Words bytes(Words words, int /*index*/) { return words; }
};

template <class Isa>
struct Int4Bytes {
  using Words = typename Isa::Words;
  static constexpr int kColumns = 8;
  static constexpr int kZero = 8;
  static constexpr int kLargest = 15;
  static constexpr float kFactor = 1;

  SPRAT_INLINE static Words bytes(Words words, int index) {
    return words >> (4 * index) & 0x0F0F0F0F;
  }
};

/// Twice an E2M1 value is an integer from -12 to 12.
template <class Isa>
struct E2m1Bytes {
  using Words = typename Isa::Words;
  static constexpr int kColumns = 8;
  static constexpr int kZero = 12;
  static constexpr int kLargest = 24;
  static constexpr float kFactor = 0.5F;
  static constexpr uint8_t kBytes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  SPRAT_INLINE static Words bytes(Words words, int index) {
    return Isa::look_up(kBytes, Int4Bytes<Isa>::bytes(words, index));
  }

  static constexpr HalfTable kShorts{[](int index) { return kBytes[index % 16]; }};

  SPRAT_INLINE static Words shorts(Words words, int index)
    requires requires { Isa::look_up_halves(kShorts.entries, words); }
  {
    return Isa::look_up_halves(kShorts.entries, words >> nibble_shift(first_of_pair(index)));
  }
};

template <int kColumnsPerWord>
struct FloatCodes {
  static constexpr int kColumns = kColumnsPerWord;
  static constexpr int kExpandFrom = kExpandCostlyFrom;
  static constexpr int kZero = 0;
  static constexpr float kFactor = 1;
};

/// Unquantized weights.
template <class Isa, Code kCode, Operand kOperand>
struct PlainDecoder : FloatCodes<32 / bits_of(kCode)> {
  using Words = typename Isa::Words;
  static constexpr int kExpandFrom = kExpandCheapFrom;

  SPRAT_INLINE static Words part(Words words, int index) {
    if constexpr (kCode == Code::F16)
      return reinterpret_cast<Words>(Isa::widen_f16(Isa::sort_halves(words), index));
    if constexpr (kCode == Code::F32 || kOperand == Operand::BF16) return words;
    return index == 0 ? words << 16 : words & 0xFFFF0000;
  }
};

template <class Isa>
struct E2m1ToBf16 : FloatCodes<8> {
  using Words = typename Isa::Words;
  static constexpr HalfTable kTable{[](int index) { return bf16_bits(kE2m1Values[index % 16]); }};

  SPRAT_INLINE static Words part(Words words, int index) {
    return Isa::look_up_halves(kTable.entries, words >> nibble_shift(first_of_pair(index)));
  }
};

/// With a 0 put above its exponent, an E4M3 code is the fp16 of 1/256 of its value, subnormals
/// included.
template <class Isa>
struct E4m3ToF32 : FloatCodes<4> {
  using Words = typename Isa::Words;
  static constexpr float kFactor = 256;

  SPRAT_INLINE static Words part(Words words, int index) {
    const Words sorted = Isa::sort_halves(words);
    const auto high = reinterpret_cast<typename Isa::Shorts>(index < 2 ? sorted << 8 : sorted);
    const Words halves = reinterpret_cast<Words>(high >> 1) & 0xBF80BF80;
    return reinterpret_cast<Words>(Isa::widen_f16(halves, index % 2));
  }
};

/// Looks up both bytes of each bf16, since shifting would leave subnormals, which bf16 products
/// take as 0.
template <class Isa>
struct E4m3ToBf16 : FloatCodes<4> {
  using Words = typename Isa::Words;
  static constexpr int kExpandFrom = kExpandCheapFrom;

  struct Tables {
    uint8_t low[128];
    uint8_t high[128];
  };
  static constexpr Tables kTables = [] {
    Tables tables{};
    for (int code = 0; code < 128; ++code) {
      const int steps = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
      const auto bits = __builtin_bit_cast(uint32_t, static_cast<float>(steps) / 512);
      tables.low[code] = static_cast<uint8_t>(bits >> 16);
      tables.high[code] = static_cast<uint8_t>(bits >> 24);
    }
    return tables;
  }();

  SPRAT_INLINE static Words part(Words words, int index) {
    const Words low = Isa::look_up_128(kTables.low, words);
    const Words high = Isa::look_up_128(kTables.high, words) | (words & 0x80808080);
    return index == 0 ? Isa::pair_even_bytes(low, high) : Isa::pair_odd_bytes(low, high);
  }
};

}  // namespace sprat::cpu
