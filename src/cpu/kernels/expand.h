#pragma once

// `Expander`, and the converters that it is made of. A converter is a decoder that may also read
// the header of its run, so it knows which vector of the panel's rows it is decoding.

#include "cpu/kernels/decoders.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/scales.h"

namespace sprat::cpu {

template <class Isa, Operand kOperand, class Converter>
void expand(const Chunk& chunk, std::byte* __restrict operands, ReadAhead& ahead, int lines) {
  using Words = typename Isa::Words;
  constexpr int kParts = Converter::kColumns / Products<Isa, kOperand>::kPerLane;
  const std::byte* header = chunk.header;
  const std::byte* words = chunk.words;
  ReadAhead stream = ahead;
  for (int left = chunk.columns; left > 0; left -= chunk.run_length) {
    const Converter converter(chunk.format, header);
    for (int slices = smaller(left, chunk.run_length) / Converter::kColumns; slices > 0; --slices) {
      stream.fetch(lines);
#pragma GCC unroll 4
      for (int v = 0; v < kPanelRows / Isa::kLanes; ++v) {
        const auto packed = load_unaligned<Words>(words + v * sizeof(Words));
#pragma GCC unroll 8
        for (int part = 0; part < kParts; ++part) {
          Isa::store(converter.part(packed, part, v),
                     operands + part * kSliceBytes + v * sizeof(Words));
        }
      }
      words += kSliceBytes;
      operands += kParts * kSliceBytes;
    }
    header += chunk.header_stride;
    words += chunk.words_gap;
  }
  ahead = stream;
}

/// Leaves the header to the product.
template <class Isa, class Decoder>
struct Unscaled {
  using Words = typename Isa::Words;
  static constexpr int kColumns = Decoder::kColumns;

  SPRAT_INLINE Unscaled(const HeaderFormat& /*format*/, const std::byte* /*header*/) {}
  SPRAT_INLINE Words part(Words words, int index, int /*v*/) const {
    return Decoder::part(words, index);
  }
};

/// 4-bit integers less their zero points, as bf16.
template <class Isa>
class CenteredInt4 {
 public:
  using Words = typename Isa::Words;
  static constexpr int kColumns = 8;

  SPRAT_INLINE CenteredInt4(const HeaderFormat& format, const std::byte* header) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Words zeros = decode_zeros<Isa>(format, header, v * Isa::kLanes, Int4Bytes<Isa>::kZero);
      Words bias = kBias - zeros;
      bias |= bias << 8;
      biases_[v] = bias | bias << 16;
    }
  }

  SPRAT_INLINE Words part(Words words, int index, int v) const {
    const Words biased = Int4Bytes<Isa>::bytes(words, index / 2) + biases_[v];
    return Isa::look_up_halves(kTable.entries, biased >> (index % 2 * 8));
  }

 private:
  static constexpr int kVectors = kPanelRows / Isa::kLanes;
  /// No zero point is larger, so no byte borrows from the next.
  static constexpr int kBias = 16;
  static constexpr Bf16Table kTable{[](int index) { return static_cast<float>(index - kBias); }};

  Words biases_[kVectors];
};

/// Codes less their zero points, as bf16, by way of fp32. `Values::column` gives the codes' values.
template <class Isa, class Values, Prescaling kPrescaling>
class ThroughFloats {
 public:
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;
  static constexpr int kColumns = Values::kColumns;

  SPRAT_INLINE ThroughFloats(const HeaderFormat& format, const std::byte* header) {
    decode_scales<Isa>(kPrescaling == Prescaling::None ? HeaderFormat{} : format, header, 0,
                       scales_);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Words zeros = decode_zeros<Isa>(format, header, v * Isa::kLanes, Values::kZero);
      offsets_[v] = -scales_[v] * Isa::to_floats(zeros);
    }
  }

  SPRAT_INLINE Words part(Words words, int index, int v) const {
    const int column = index / 2 * 4 + index % 2;
    const Floats low = weight(words, column, v);
    const Floats high = weight(words, column + 2, v);
    if constexpr (kPrescaling == Prescaling::Rounded) return Isa::pair_as_bf16(low, high);
    return reinterpret_cast<Words>(low) >> 16 | (reinterpret_cast<Words>(high) & 0xFFFF0000);
  }

 private:
  static constexpr int kVectors = kPanelRows / Isa::kLanes;

  SPRAT_INLINE Floats weight(Words words, int column, int v) const {
    const Floats value = Values::column(words, column);
    if constexpr (Values::kZero == 0) return value * scales_[v];
    return Isa::multiply_add(value, scales_[v], offsets_[v]);
  }

  Floats scales_[kVectors];
  Floats offsets_[kVectors];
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
