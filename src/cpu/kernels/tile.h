#pragma once

// The one multiplication kernel: a few tokens times a chunk of a panel, for any instruction set,
// decoder and operand type.

#include "cpu/kernels/decoders.h"
#include "cpu/kernels/products.h"

namespace sprat::cpu {

template <class Isa, Operand kOperand, class Decoder, int kTokens>
class Tile {
 public:
  /// A `TileKernel`.
  static void multiply(const Chunk& chunk, const std::byte* records, float* sums, uintptr_t ahead) {
    const Layout& layout = *chunk.layout;
    const int step = ceil_div(chunk.prefetch_step, kPanelRows / kRows);
    for (int row = 0; row < kPanelRows; row += kRows) {
      const std::byte* header = chunk.header;
      const std::byte* words = chunk.words + int64_t{row} * kWordBytes;
      const std::byte* inputs = records;
      const std::byte* terms = records + terms_offset(kOperand);
      for (int column = 0; column < chunk.columns; terms += sizeof(SpanTerms)) {
        const int end = column + chunk.span < chunk.columns ? column + chunk.span : chunk.columns;
        const std::byte* inputs_end = records + int64_t{end} * operand_bytes(kOperand);
        Sums partial[kTokens][kVectors];
        each([&](int token, int v) { partial[token][v] = Arithmetic::zero(); });
        do {
          prefetch(ahead);
          add_products(words, inputs, partial);
          ahead += step;
          words += kSliceBytes;
          inputs += int64_t{kParts} * kWordBytes;
        } while (inputs != inputs_end);
        add_scaled(chunk, header, row, terms, partial, sums + row);
        column = end;
        if ((column & (layout.run_length - 1)) == 0) {
          header += chunk.header_stride;
          words += chunk.words_gap;
        }
      }
    }
  }

 private:
  using Arithmetic = Products<Isa, kOperand>;
  using Sums = typename Arithmetic::Sums;
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;

  static constexpr int kParts = Decoder::kColumns / Arithmetic::kPerLane;
  static constexpr int64_t kRecordBytes = record_bytes(kOperand);
  /// As much of the panel's width as the registers hold, leaving room to decode.
  static constexpr int kVectors = [] {
    int vectors = kPanelRows / Isa::kLanes;
    while (vectors > 4 || vectors * kTokens > Isa::kSumRegisters) vectors /= 2;
    return vectors;
  }();
  static constexpr int kRows = kVectors * Isa::kLanes;

  template <class Body>
  SPRAT_INLINE static void each(Body body) {
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; ++token) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) body(token, v);
    }
  }

  /// One line more than a step reads, to keep up with the headers too.
  SPRAT_INLINE static void prefetch(uintptr_t address) {
#pragma GCC unroll 8
    for (int offset = 0; offset <= kRows * kWordBytes; offset += kCacheLine) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the weights
      __builtin_prefetch(reinterpret_cast<const void*>(address + offset));
    }
  }

  SPRAT_INLINE static void add_products(const std::byte* words, const std::byte* inputs,
                                        Sums (&partial)[kTokens][kVectors]) {
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
      Words weights[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        weights[v] = Decoder::part(load_unaligned<Words>(words + v * sizeof(Words)), part);
      }
      each([&](int token, int v) {
        const std::byte* input = inputs + token * kRecordBytes + int64_t{part} * kWordBytes;
        partial[token][v] = Arithmetic::add(partial[token][v], weights[v],
                                            Isa::splat(load_unaligned<uint32_t>(input)));
      });
    }
  }

  /// Applies a span's zero points, exactly, and then its scales.
  SPRAT_INLINE static void add_scaled(const Chunk& chunk, const std::byte* header, int row,
                                      const std::byte* terms, Sums (&partial)[kTokens][kVectors],
                                      float* sums) {
    const Layout& layout = *chunk.layout;
    const auto terms_of = [&](int token) -> const SpanTerms& {
      return *reinterpret_cast<const SpanTerms*>(terms + token * kRecordBytes);
    };
    Floats values[kTokens][kVectors];
    if constexpr (Arithmetic::kIsInteger) {
      each([&](int token, int v) { partial[token][v] = Arithmetic::finish(partial[token][v]); });
      if (layout.has_zeros) {
        Words zeros[kVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          zeros[v] = Isa::load_u8(header + layout.scale_bytes + row + v * Isa::kLanes);
        }
        each([&](int token, int v) { partial[token][v] += zeros[v] * terms_of(token).offset; });
      } else {
        each([&](int token, int v) { partial[token][v] += terms_of(token).offset; });
      }
      each([&](int token, int v) {
        values[token][v] = Isa::to_floats(partial[token][v]) * terms_of(token).scale;
      });
    } else {
      each([&](int token, int v) { values[token][v] = partial[token][v]; });
      if (chunk.has_input_scales) {
        each([&](int token, int v) { values[token][v] *= terms_of(token).scale; });
      }
    }
    Floats scales[kVectors];
    decode_scales<Isa>(layout, header, row, scales);
    each([&](int token, int v) {
      float* sum = sums + token * kPanelRows + v * Isa::kLanes;
      Isa::store(Isa::multiply_add(values[token][v], scales[v], load_unaligned<Floats>(sum)), sum);
    });
  }
};

/// `Multiplier::expand`: writes what `Verbatim` reads, with no gaps between runs.
template <class Isa, Operand kOperand, class Decoder>
void expand(const Chunk& chunk, std::byte* operands) {
  using Words = typename Isa::Words;
  constexpr int kParts = Decoder::kColumns / Products<Isa, kOperand>::kPerLane;
  const std::byte* words = chunk.words;
  const int columns = chunk.columns;
  const int run_mask = chunk.layout->run_length - 1;
  const int gap = chunk.words_gap;
  for (int column = Decoder::kColumns; column <= columns; column += Decoder::kColumns) {
#pragma GCC unroll 4
    for (int offset = 0; offset < kSliceBytes; offset += sizeof(Words)) {
      const auto packed = load_unaligned<Words>(words + offset);
#pragma GCC unroll 8
      for (int part = 0; part < kParts; ++part) {
        Isa::store(Decoder::part(packed, part), operands + int64_t{part} * kSliceBytes + offset);
      }
    }
    operands += int64_t{kParts} * kSliceBytes;
    words += kSliceBytes + ((column & run_mask) == 0 ? gap : 0);
  }
}

}  // namespace sprat::cpu
