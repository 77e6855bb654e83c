#pragma once

// A decoder turns a lane's packed words for one MMA step into its A fragment:
//
//   kExponentGap          the fragment holds (value - zero) / 2^kExponentGap
//   zero_term(zero, row)  a zero point, in the form that `decode` takes; integer codes only
//   decode(words, zeros, i)  fragment register i, which belongs to row i % 2 of the lane's pair

#include "cuda/device/pairs.cuh"

namespace sprat::cuda {

struct DecoderDefaults {
  static constexpr int kExponentGap = 0;
  static SPRAT_DEVICE uint32_t zero_term(uint32_t /*zero*/, int /*row*/) { return 0; }
};

/// Codes that already are the operand.
struct IdentityDecoder : DecoderDefaults {
  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, const uint32_t* /*zeros*/, int i) {
    return words[i];
  }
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
struct Decoder<Code::F32, Operand::F16> : DecoderDefaults {
  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, const uint32_t* /*zeros*/, int i) {
    return Pair<Operand::F16>::from_floats(__uint_as_float(words[2 * i]),
                                           __uint_as_float(words[2 * i + 1]));
  }
};

/// A nibble set into the mantissa of a power of two, at the place worth 1, is added to it. fp16 has
/// room to do that where the second row's nibbles already lie, which saves their shift.
template <Operand kOperand>
struct Decoder<Code::Int4, kOperand> : DecoderDefaults {
  using P = Pair<kOperand>;
  static constexpr int kSecondRowBit = P::kIsBf16 ? 0 : 4;

  template <int kBit>
  static SPRAT_DEVICE uint32_t offset_nibbles(uint32_t word) {
    return mask_and_flip<(0x000F000FU << kBit), P::power_of_two(P::kMantissaBits - kBit)>(word);
  }

  static SPRAT_DEVICE uint32_t zero_term(uint32_t zero, int row) {
    const int bit = row * kSecondRowBit;
    return zero * (0x10001U << bit) + P::power_of_two(P::kMantissaBits - bit);
  }

  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, const uint32_t* zeros, int i) {
    const uint32_t offset =
        i % 2 == 0 ? offset_nibbles<0>(words[0] >> (4 * i))
                   : offset_nibbles<kSecondRowBit>(words[0] >> (4 * i - kSecondRowBit));
    return P::subtract(offset, zeros[i % 2]);
  }
};

/// As E4M3, the bytes 0 to 15 are 2^-9 times their number, so only sign and magnitude are needed:
/// a nibble n of 8 or more has magnitude n & 7, and a smaller one has ((n & 7) ^ 7) + 1.
template <>
struct Decoder<Code::Int4, Operand::E4M3> : DecoderDefaults {
  static constexpr int kExponentGap = 9;

  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, const uint32_t* /*zeros*/, int i) {
    const uint32_t nibbles = words[i / 2] >> (i % 2 * 4);
    const uint32_t is_negative = mask_and_flip<0x01010101, 0x01010101>(nibbles >> 3);
    return ((nibbles & 0x07070707) ^ (is_negative * 7)) + is_negative * 0x81;
  }
};

/// A signed byte plus 128 fits the mantissa of 1024.
template <>
struct Decoder<Code::Int8, Operand::F16> : DecoderDefaults {
  using P = Pair<Operand::F16>;
  static constexpr uint32_t kOffset = P::power_of_two(P::kMantissaBits);

  static SPRAT_DEVICE uint32_t zero_term(uint32_t zero, int /*row*/) {
    return zero * 0x10001U + kOffset;
  }

  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, const uint32_t* zeros, int i) {
    const uint32_t bytes = words[i % 2] >> (i / 2 * 8);
    return P::subtract(mask_and_flip<0x00FF00FF, kOffset | 0x00800080>(bytes), zeros[i % 2]);
  }
};

/// Only seven bits fit the mantissa of 128. The eighth, on its own, lands in the exponent and makes
/// 256, so the difference of the two is the signed byte.
template <>
struct Decoder<Code::Int8, Operand::BF16> : DecoderDefaults {
  using P = Pair<Operand::BF16>;
  static constexpr uint32_t kOffset = P::power_of_two(P::kMantissaBits);

  static SPRAT_DEVICE uint32_t signed_bytes(uint32_t bytes) {
    return P::subtract(mask_and_flip<0x007F007F, kOffset>(bytes),
                       mask_and_flip<0x00800080, kOffset>(bytes));
  }

  static SPRAT_DEVICE uint32_t zero_term(uint32_t zero, int /*row*/) {
    return signed_bytes((zero ^ 0x80) * 0x10001U);
  }

  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, const uint32_t* zeros, int i) {
    return P::subtract(signed_bytes(words[i % 2] >> (i / 2 * 8)), zeros[i % 2]);
  }
};

/// A narrow float whose fields are moved into a wider one's, subnormals included, differs from its
/// value only by the two exponent biases.
template <Operand kOperand>
struct Decoder<Code::E4M3, kOperand> : DecoderDefaults {
  using P = Pair<kOperand>;
  static constexpr int kExponentGap = P::kBias - 7;
  static constexpr int kShift = P::kMantissaBits - 3;

  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, const uint32_t* /*zeros*/, int i) {
    const uint32_t halves = i < 2 ? extend_bytes<0>(words[i % 2]) : extend_bytes<1>(words[i % 2]);
    return (halves << kShift) & (0x80008000 | 0x007F007FU << kShift);
  }
};

/// As for E4M3. The packed nibble is (magnitude << 1) | sign, and one multiplication makes two
/// copies that do not overlap: one with the sign in place, and one with the magnitude.
template <Operand kOperand>
struct Decoder<Code::E2M1, kOperand> : DecoderDefaults {
  using P = Pair<kOperand>;
  static constexpr int kExponentGap = P::kBias - 1;
  static constexpr int kMagnitudeBit = P::kMantissaBits - 1;

  static SPRAT_DEVICE uint32_t decode(const uint32_t* words, const uint32_t* /*zeros*/, int i) {
    const int bit = i % 2 * 4;
    const uint32_t nibbles = (words[0] >> (i / 2 * 8)) & (0x000F000FU << bit);
    const uint32_t copies = nibbles * ((0x8000U | 1U << (kMagnitudeBit - 1)) >> bit);
    return copies & (0x80008000 | 0x00070007U << kMagnitudeBit);
  }
};

}  // namespace sprat::cuda
