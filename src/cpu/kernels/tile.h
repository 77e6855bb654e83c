#pragma once

// The multiplication kernel for vector units: a few tokens times a chunk of a panel, for any
// instruction set, decoder and operand type.

#include "cpu/kernels/products.h"
#include "cpu/kernels/scales.h"

namespace sprat::cpu {

/// It covers the panel `kVectors` vectors of rows at a time. With `kShortSpans` it holds the scaled
/// sums in registers too, and adds them to memory once for the chunk. An int16 chunk has one input
/// scale, which waits until then.
template <class Isa, Operand kOperand, class Decoder, int kTokens, int kVectors, bool kShortSpans>
class Tile {
 public:
  /// A `TileKernel`.
  static void multiply(const Chunk& chunk, const std::byte* records, float* sums, uintptr_t ahead) {
    const int step = ceil_div(chunk.prefetch_step, kPanelRows / kRows);
    auto next_records = reinterpret_cast<uintptr_t>(records) + kTokens * kRecordBytes;
    for (int row = 0; row < kPanelRows; row += kRows) {
      const std::byte* header = chunk.header;
      const std::byte* words = chunk.words + row * kWordBytes;
      const std::byte* inputs = records;
      const std::byte* terms = records + terms_offset(kOperand);
      Scaled held = {};
      for (int column = 0; column < chunk.columns; terms += sizeof(SpanTerms)) {
        column = smaller(column + chunk.span, chunk.columns);
        const std::byte* inputs_end = records + column * operand_bytes(kOperand);
        Partial partial[kChains] = {};
        if constexpr (Arithmetic::kIsInteger) {
          start_from_offsets(chunk.format, header, row, terms, partial[0]);
        }
        do {
          prefetch(ahead);
          for (int offset = 0; offset < kNextRecordsStep; offset += kCacheLine) {
            prefetch_line(next_records + offset);
          }
          next_records += kNextRecordsStep;
          add_products(words, inputs, partial);
          ahead += step;
          words += kSliceBytes;
          inputs += kParts * kWordBytes;
        } while (inputs != inputs_end);
        settle(partial);
        add_scaled(chunk, header, row, terms, partial[0], held, sums + row);
        if ((column & (chunk.run_length - 1)) == 0) {
          header += chunk.header_stride;
          words += chunk.words_gap;
        }
      }
      if constexpr (kShortSpans) add_held(records + terms_offset(kOperand), held, sums + row);
    }
  }

 private:
  using Arithmetic = Products<Isa, kOperand>;
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;

  static constexpr int kParts = Decoder::kColumns / Arithmetic::kPerLane;
  static constexpr int64_t kRecordBytes = record_bytes(kOperand);
  static constexpr bool kScalesSpans =
      kOperand != Operand::F32 && (kOperand != Operand::Int16 || !kShortSpans);
  static constexpr int kRows = kVectors * Isa::kLanes;
  static_assert(kPanelRows % kRows == 0);
  /// One token has too few sums to hide a product's latency. Only integer sums may be split, since
  /// a token's result must not depend on its tile.
  static constexpr int kChains =
      kTokens == 1 && kParts > 1 && Isa::kRegisters > 16 && Arithmetic::kIsInteger ? 2 : 1;

  /// Large tiles serve many tokens, whose records outgrow the second-level cache or come from
  /// another thread. Each turn of the inner loop fetches this many bytes of the next tile's.
  static constexpr int kTurns = chunk_columns(kOperand) / Decoder::kColumns * kPanelRows / kRows;
  static constexpr int kNextRecordsStep =
      kTokens > 3 ? ceil_div<int>(kTokens * kRecordBytes, kTurns) : 0;

  using Partial = typename Arithmetic::Sums[kTokens][kVectors];
  using Scaled = Floats[kTokens][kVectors];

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
      prefetch_line(address + offset);
    }
  }

  SPRAT_INLINE static void add_products(const std::byte* words, const std::byte* inputs,
                                        Partial (&partial)[kChains]) {
    const auto decode = [&](int part, int v) __attribute__((always_inline)) {
      return Decoder::part(load_unaligned<Words>(words + v * sizeof(Words)), part);
    };
    const auto add = [&](int part, int token, int v, Words weights) __attribute__((always_inline)) {
      const std::byte* input = inputs + token * kRecordBytes + part * kWordBytes;
      auto& sum = partial[part % kChains][token][v];
      sum = Arithmetic::add(sum, weights, Isa::splat(load_unaligned<uint32_t>(input)));
    };
    if constexpr (kTokens == 1) {
      // Finishing one word before the next keeps a decoder's common terms from spilling.
      each([&](int token, int v) {
#pragma GCC unroll 8
        for (int part = 0; part < kParts; ++part) add(part, token, v, decode(part, v));
      });
      return;
    }
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
      Words weights[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) weights[v] = decode(part, v);
      each([&](int token, int v) { add(part, token, v, weights[v]); });
    }
  }

  /// Joins the chains. Without the barriers g++ copies every partial sum on each turn of the loop
  /// before, and keeps a second copy of the caller's sums on the stack.
  SPRAT_INLINE static void settle(Partial (&partial)[kChains]) {
    each([&](int token, int v) {
      partial[0][token][v] = Isa::pin(partial[0][token][v]);
      if constexpr (kChains == 2) partial[0][token][v] += Isa::pin(partial[1][token][v]);
    });
    asm volatile("" ::: "memory");
  }

  SPRAT_INLINE static const SpanTerms& terms_of(const std::byte* terms, int token) {
    return *reinterpret_cast<const SpanTerms*>(terms + token * kRecordBytes);
  }

  /// Accounts for the zero points, exactly: sum((w - zero) x) = sum(w x) - zero sum(x).
  SPRAT_INLINE static void start_from_offsets(const HeaderFormat& format, const std::byte* header,
                                              int row, const std::byte* terms, Partial& partial) {
    if (!format.has_zeros) {
      return each(
          [&](int token, int v) { partial[token][v] = Isa::splat(terms_of(terms, token).offset); });
    }
    const std::byte* zeros = header + format.scale_bytes + row;
    each([&](int token, int v) {
      partial[token][v] = Arithmetic::multiples(terms_of(terms, token).offset,
                                                Isa::load_u8(zeros + v * Isa::kLanes));
    });
  }

  /// Takes each sum through all of its steps in turn, so that they overlap on different units.
  SPRAT_INLINE static void add_scaled(const Chunk& chunk, const std::byte* header, int row,
                                      const std::byte* terms, Partial& partial, Scaled& held,
                                      float* sums) {
    Floats scales[kVectors];
    decode_scales<Isa>(chunk.format, header, row, scales);
    float input_scale = 1;
    each([&](int token, int v) {
      if (v == 0) input_scale = terms_of(terms, token).scale;
      Floats product = Arithmetic::to_floats(partial[token][v]);
      if constexpr (kScalesSpans) product *= input_scale;
      if constexpr (kShortSpans) {
        held[token][v] = Isa::pin(Isa::multiply_add(product, scales[v], held[token][v]));
      } else {
        add_product<Isa>(product, scales[v], sums + token * kPanelRows + v * Isa::kLanes);
      }
    });
  }

  SPRAT_INLINE static void add_held(const std::byte* terms, const Scaled& held, float* sums) {
    each([&](int token, int v) {
      const float scale = kScalesSpans ? 1 : terms_of(terms, token).scale;
      add_product<Isa>(held[token][v], Isa::splat(scale),
                       sums + token * kPanelRows + v * Isa::kLanes);
    });
  }
};

}  // namespace sprat::cpu
