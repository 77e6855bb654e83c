#pragma once

// `Expander`, and the converters that it is made of. A converter is a decoder for one vector of
// rows that may also read their part of each run's header.

#include "cpu/kernels/decoders.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/scales.h"

namespace sprat::cpu {

template <class Isa, Operand kOperand, class Converter, int kRows = kPanelRows>
void expand(const Chunk& chunk, int first_row, std::byte* __restrict operands, ReadAhead& ahead) {
  using Words = typename Isa::Words;
  constexpr int kParts = Converter::kColumns / Products<Isa, kOperand>::kPerLane;
  constexpr int kVectors = kRows / Isa::kLanes;
  const std::byte* header = chunk.header;
  const std::byte* words = chunk.words + first_row * kWordBytes;
  ReadAhead stream = ahead;
  for (int left = chunk.columns; left > 0; left -= chunk.run_length) {
    Converter converters[kVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      converters[v].start_run(chunk.format, header, first_row + v * Isa::kLanes);
    }
    for (int slices = smaller(left, chunk.run_length) / Converter::kColumns; slices > 0; --slices) {
      if constexpr (kRows == kMatrixPanelRows) stream.advance(chunk.prefetch_step);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const auto packed = load_unaligned<Words>(words + v * sizeof(Words));
#pragma GCC unroll 8
        for (int part = 0; part < kParts; ++part) {
          Isa::store(converters[v].part(packed, part),
                     operands + (part * kVectors + v) * sizeof(Words));
        }
      }
      words += kSliceBytes;
      operands += kParts * kVectors * sizeof(Words);
    }
    header += chunk.header_stride;
    words += chunk.words_gap;
  }
  ahead = stream;
}

/// Leaves the header to the product.
template <class Decoder>
struct Unscaled : Decoder {
  SPRAT_INLINE void start_run(const HeaderFormat& /*format*/, const std::byte* /*header*/,
                              int /*row*/) {}
};

/// 4-bit integers less their zero points, as bf16.
template <class Isa>
class CenteredInt4 {
 public:
  using Words = typename Isa::Words;
  static constexpr int kColumns = 8;

  SPRAT_INLINE void start_run(const HeaderFormat& format, const std::byte* header, int row) {
    biases_ = kBias - decode_zeros<Isa>(format, header, row, Int4Bytes<Isa>::kZero);
    biases_ |= biases_ << 8;
    biases_ |= biases_ << 16;
  }

  SPRAT_INLINE Words part(Words words, int index) const {
    const Words biased = Int4Bytes<Isa>::bytes(words, index / 2) + biases_;
    return Isa::look_up_halves(kTable.entries, biased >> (index % 2 * 8));
  }

 private:
  /// Keeps each byte from 1 to 31, so that none borrows from the next.
  static constexpr int kBias = 16;
  static constexpr HalfTable kTable{
      [](int index) { return bf16_bits(static_cast<float>(index - kBias)); }};

  Words biases_;
};

/// Codes less their zero points, as bf16, by way of fp32. `Values::column` gives the codes' values.
template <class Isa, class Values, Prescaling kPrescaling>
class ThroughFloats {
 public:
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;
  static constexpr int kColumns = Values::kColumns;

  SPRAT_INLINE void start_run(const HeaderFormat& format, const std::byte* header, int row) {
    Floats scales[1] = {Isa::splat(1.0F)};
    if constexpr (kPrescaling != Prescaling::None) decode_scales<Isa>(format, header, row, scales);
    scales_ = scales[0];
    offsets_ = -scales_ * Isa::to_floats(decode_zeros<Isa>(format, header, row, Values::kZero));
  }

  SPRAT_INLINE Words part(Words words, int index) const {
    const int column = first_of_pair(index);
    const Floats low = weight(words, column);
    const Floats high = weight(words, column + 2);
    if constexpr (kPrescaling == Prescaling::Rounded) return Isa::pair_as_bf16(low, high);
    return Isa::pair_high_halves(reinterpret_cast<Words>(low), reinterpret_cast<Words>(high));
  }

 private:
  SPRAT_INLINE Floats weight(Words words, int column) const {
    const Floats value = Values::column(words, column);
    if constexpr (Values::kZero == 0) return value * scales_;
    return Isa::multiply_add(value, scales_, offsets_);
  }

  Floats scales_;
  Floats offsets_;
};

template <class Isa>
struct Int4Values {
  static constexpr int kColumns = 8;
  static constexpr int kZero = Int4Bytes<Isa>::kZero;
  static constexpr float kValues[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

  SPRAT_INLINE static typename Isa::Floats column(typename Isa::Words words, int index) {
    return Isa::look_up_floats(kValues, words >> nibble_shift(index));
  }
};

template <class Isa>
struct E2m1Values {
  static constexpr int kColumns = 8;
  static constexpr int kZero = 0;

  SPRAT_INLINE static typename Isa::Floats column(typename Isa::Words words, int index) {
    return Isa::look_up_floats(kE2m1Values, words >> nibble_shift(index));
  }
};

template <class Isa>
struct Int8Values {
  static constexpr int kColumns = 4;
  static constexpr int kZero = Int8Bytes<Isa>::kZero;

  SPRAT_INLINE static typename Isa::Floats column(typename Isa::Words words, int index) {
    return Isa::to_floats(words >> (8 * index) & 0xFF);
  }
};

template <class Isa>
struct E4m3Values {
  static constexpr int kColumns = 4;
  static constexpr int kZero = 0;

  SPRAT_INLINE static typename Isa::Floats column(typename Isa::Words words, int index) {
    const auto pair = E4m3ToBf16<Isa>::part(words, index % 2);
    return reinterpret_cast<typename Isa::Floats>(index < 2 ? pair << 16 : pair & 0xFFFF0000);
  }
};

}  // namespace sprat::cpu
