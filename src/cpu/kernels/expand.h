#pragma once

// The forms of `Multiplier::expand`. They write what `Verbatim` reads, with no gaps between runs.

#include "cpu/kernels/products.h"
#include "cpu/kernels/scales.h"

namespace sprat::cpu {

template <class Isa, Operand kOperand, class Decoder>
void expand(const Chunk& chunk, std::byte* __restrict operands) {
  using Words = typename Isa::Words;
  constexpr int kParts = Decoder::kColumns / Products<Isa, kOperand>::kPerLane;
  const std::byte* words = chunk.words;
  for (int column = Decoder::kColumns; column <= chunk.columns; column += Decoder::kColumns) {
#pragma GCC unroll 4
    for (int offset = 0; offset < kSliceBytes; offset += sizeof(Words)) {
      const auto packed = load_unaligned<Words>(words + offset);
#pragma GCC unroll 8
      for (int part = 0; part < kParts; ++part) {
        Isa::store(Decoder::part(packed, part), operands + part * kSliceBytes + offset);
      }
    }
    operands += kParts * kSliceBytes;
    words += kSliceBytes + ((column & (chunk.run_length - 1)) == 0 ? chunk.words_gap : 0);
  }
}

/// Writes 4-bit codes as scaled bf16 weights, so that short runs no longer cut the sums short.
/// `Values::kValues` holds the value of each code.
template <class Isa, class Values>
void expand_scaled(const Chunk& chunk, std::byte* __restrict operands) {
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;
  constexpr int kVectors = kPanelRows / Isa::kLanes;
  constexpr int kColumns = 8;
  const std::byte* header = chunk.header;
  const std::byte* words = chunk.words;
  for (int column = 0; column < chunk.columns;) {
    Floats scales[kVectors];
    Floats offsets[kVectors];
    decode_scales<Isa>(chunk.format, header, 0, scales);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const std::byte* zeros = header + chunk.format.scale_bytes + v * Isa::kLanes;
      offsets[v] = -scales[v] * (chunk.format.has_zeros ? Isa::to_floats(Isa::load_u8(zeros))
                                                        : Isa::splat(Values::kMidpoint));
    }
    do {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const auto packed = load_unaligned<Words>(words + v * sizeof(Words));
        const auto weights = [&](int bit) {
          return Isa::multiply_add(Isa::look_up_floats(Values::kValues, packed >> bit), scales[v],
                                   offsets[v]);
        };
        // Columns (0, 2), (1, 3), (4, 6) and (5, 7), as the other decoders pair them.
#pragma GCC unroll 4
        for (int part = 0; part < 4; ++part) {
          const int bit = part % 2 * 8 + part / 2 * 4;
          Isa::store(Isa::pair_as_bf16(weights(bit), weights(bit + 16)),
                     operands + part * kSliceBytes + v * sizeof(Words));
        }
      }
      words += kSliceBytes;
      operands += 4 * kSliceBytes;
      column += kColumns;
    } while (column < chunk.columns && (column & (chunk.run_length - 1)) != 0);
    header += chunk.header_stride;
    words += chunk.words_gap;
  }
}

struct Int4Values {
  static constexpr float kValues[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  static constexpr float kMidpoint = 8;
};

struct E2m1Values {
  static constexpr float kValues[16] = {0, 0.5,  1,  1.5,  2,  3,  4,  6,
                                        0, -0.5, -1, -1.5, -2, -3, -4, -6};
  static constexpr float kMidpoint = 0;
};

}  // namespace sprat::cpu
