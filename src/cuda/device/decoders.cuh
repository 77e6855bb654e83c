#pragma once

// A decoder turns a lane's packed words for one MMA step into its A fragment, up to a factor:
//
//   decode(words, i)    fragment register i, which belongs to row i % 2 of the lane's pair
//   gap(row)            that register, less its zero term, is (value - zero) / 2^gap
//   zero_terms(bytes)   what `decode` gives for the zero points of both rows; integer codes only
//   kIsProportional     the register is the code over 2^gap, so a zero term is too

#include "cuda/device/pairs.cuh"
#include "cuda/e2m1_bits.h"

namespace sprat::cuda {

template <int kGap, int kSecondRowGap = kGap>
struct DecoderWithGap {
  static constexpr bool kIsProportional = false;
  static constexpr int gap(int row) { return row == 0 ? kGap : kSecondRowGap; }
};

/// Codes that already are the operand.
struct IdentityDecoder : DecoderWithGap<0> {
  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, int i) { return words[i]; }
};

template <Code kCode, Operand kOperand>
struct Decoder;

template <>
struct Decoder<Code::BF16, Operand::BF16> : IdentityDecoder {};
template <>
struct Decoder<Code::F16, Operand::F16> : IdentityDecoder {};
template <>
struct Decoder<Code::Int8, Operand::Int8> : IdentityDecoder {};
template <>
struct Decoder<Code::E4M3, Operand::E4M3> : IdentityDecoder {};

template <>
struct Decoder<Code::F32, Operand::F16> : DecoderWithGap<0> {
  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, int i) {
    return Pair<Operand::F16>::from_floats(__uint_as_float(words[2 * i]),
                                           __uint_as_float(words[2 * i + 1]));
  }
};

/// Bytes 0 and 1, in the two halves.
SPRAT_DEVICE uint32_t spread_bytes(uint32_t bytes) { return __byte_perm(bytes, 0, 0x4140); }

/// A bf16 whose bits are a number below 256 is that number over 2^133, so a mask decodes a nibble
/// where it lies.
template <>
struct Decoder<Code::Int4, Operand::BF16> : DecoderWithGap<133, 129> {
  static constexpr bool kIsProportional = true;

  static SPRAT_DEVICE uint32_t zero_terms(uint32_t bytes) { return bytes * 0x1001 & 0x01F0001F; }

  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, int i) {
    return words[0] >> (i / 2 * 8) & 0x000F000FU << (i % 2 * 4);
  }
};

/// fp16 has no range to spare for that. A nibble set into the mantissa of a power of two, at the
/// place worth 1, is added to it: 1024 for the first row, and 64 for the second.
template <>
struct Decoder<Code::Int4, Operand::F16> : DecoderWithGap<0> {
  using P = Pair<Operand::F16>;

  static SPRAT_DEVICE uint32_t zero_terms(uint32_t bytes) {
    return mask_and_flip<0x01F0001F, P::powers_of_two(10, 6)>(bytes * 0x1001);
  }

  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, int i) {
    const uint32_t word = words[0] >> (i / 2 * 8);
    return i % 2 == 0 ? mask_and_flip<0x000F000F, P::power_of_two(10)>(word)
                      : mask_and_flip<0x00F000F0, P::power_of_two(6)>(word);
  }
};

/// As E4M3, the bytes 0 to 15 are their number over 2^9, so a nibble's distance from 8 is its
/// magnitude. Its top bit serves as the sign, which negates every weight.
template <>
struct Decoder<Code::Int4, Operand::E4M3> : DecoderWithGap<9> {
  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, int i) {
    const uint32_t word = words[i / 2];
    const uint32_t low = i % 2 == 0 ? word : word >> 4;
    const uint32_t high = i % 2 == 0 ? word << 4 : word;
    return __vabsdiffu4(low & 0x0F0F0F0F, 0x08080808) | (high & 0x80808080);
  }
};

/// As for nibbles, once the sign bit is flipped back.
template <Operand kOperand>
struct Decoder<Code::Int8, kOperand> : DecoderWithGap<Pair<kOperand>::kIsBf16 ? 133 : 0> {
  static constexpr bool kIsProportional = Pair<kOperand>::kIsBf16;
  static constexpr uint32_t kOffset = kIsProportional ? 0 : Pair<kOperand>::power_of_two(10);

  static SPRAT_DEVICE uint32_t zero_terms(uint32_t bytes) { return spread_bytes(bytes) | kOffset; }

  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, int i) {
    return mask_and_flip<0x00FF00FF, kOffset | 0x00800080>(words[i % 2] >> (i / 2 * 8));
  }
};

/// A narrow float whose fields are moved into a wider one's, subnormals included, differs from its
/// value only by the two exponent biases.
template <Operand kOperand>
struct Decoder<Code::E4M3, kOperand> : DecoderWithGap<Pair<kOperand>::kBias - 7> {
  static constexpr int kShift = Pair<kOperand>::kMantissaBits - 3;

  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, int i) {
    const uint32_t halves = i < 2 ? extend_bytes<0>(words[i % 2]) : extend_bytes<1>(words[i % 2]);
    return (halves << kShift) & (0x80008000 | 0x007F007FU << kShift);
  }
};

template <>
struct Decoder<Code::E2M1, Operand::BF16> : DecoderWithGap<126> {
  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, int i) {
    return e2m1_fields(words[0], i);
  }
};

/// A quarter of that bf16 has 32 times the value for its bits, and so reads as a subnormal fp16.
template <>
struct Decoder<Code::E2M1, Operand::F16> : DecoderWithGap<19> {
  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, int i) {
    using P = Pair<Operand::BF16>;
    return P::multiply(e2m1_fields(words[0], i), P::power_of_two(-2));
  }
};

}  // namespace sprat::cuda
