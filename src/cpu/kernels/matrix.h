#pragma once

// The multiplication kernel for a matrix unit. Sixteen slices of a panel already are a matrix of
// weights, and sixteen records a matrix of inputs, so both are loaded where they lie.

#include "cpu/kernels/products.h"
#include "cpu/kernels/scales.h"

namespace sprat::cpu {

/// Two matrices of inputs times two of weights make four of sums, which fills the registers.
template <class Isa, Operand kOperand>
struct MatrixRegisters {
  static constexpr int kInputs = 4;
  static constexpr int kWeights = 6;

  /// Each step multiplies `depth` bytes of twice `tokens` records.
  SPRAT_INLINE static void shape(int tokens, int depth) {
    typename Isa::Shapes shapes;
    for (int matrix = 0; matrix < kWeights + 2; ++matrix) {
      const bool is_input = matrix >= kInputs && matrix < kWeights;
      shapes.rows[matrix] = static_cast<uint8_t>(matrix < kWeights ? tokens : depth / kWordBytes);
      shapes.row_bytes[matrix] = static_cast<uint16_t>(is_input ? depth : Isa::kMatrixRowBytes);
    }
    Isa::shape_matrices(shapes);
  }

  SPRAT_INLINE static void zero() {
    Isa::template zero_matrix<0>();
    Isa::template zero_matrix<1>();
    Isa::template zero_matrix<2>();
    Isa::template zero_matrix<3>();
  }

  template <int kInput, int kWeight>
  SPRAT_INLINE static void multiply() {
    constexpr int kSums = 2 * kInput + kWeight;
    if constexpr (kOperand == Operand::Int8) {
      Isa::template multiply_bytes<kSums, kWeights + kWeight, kInputs + kInput>();
    } else {
      Isa::template multiply_bf16<kSums, kWeights + kWeight, kInputs + kInput>();
    }
  }

  /// The second matrix of inputs starts `second` tokens after the first.
  SPRAT_INLINE static void step(const std::byte* words, const std::byte* inputs, int second) {
    constexpr int64_t kRecordBytes = record_bytes(kOperand);
    Isa::template load_matrix<kWeights>(words, kSliceBytes);
    Isa::template load_matrix<kInputs>(inputs, kRecordBytes);
    multiply<0, 0>();
    Isa::template load_matrix<kWeights + 1>(words + Isa::kMatrixRowBytes, kSliceBytes);
    multiply<0, 1>();
    Isa::template load_matrix<kInputs + 1>(inputs + second * kRecordBytes, kRecordBytes);
    multiply<1, 0>();
    multiply<1, 1>();
  }

  template <class Vector>
  SPRAT_INLINE static void store(Vector (*sums)[2], int second) {
    Isa::template store_matrix<0>(&sums[0][0], sizeof(*sums));
    Isa::template store_matrix<1>(&sums[0][1], sizeof(*sums));
    Isa::template store_matrix<2>(&sums[second][0], sizeof(*sums));
    Isa::template store_matrix<3>(&sums[second][1], sizeof(*sums));
  }
};

template <class Isa, Operand kOperand>
class MatrixKernel {
 public:
  /// A slab is the columns that are expanded at once.
  static constexpr int kSlabBytes = 16 << 10;
  static constexpr int kSlabColumns = kSlabBytes / kPanelRows / operand_bytes(kOperand);

  /// `Multiplier::matrix`.
  static void multiply(const PanelProduct& product, float* sums) {
    alignas(kCacheLine) std::byte operands[kSlabBytes];
    Partial partial[kGroupTokens][2];
    const int expand_lines = product.expand == nullptr ? 0 : 2;

    Chunk stored = product.weights;
    const int columns = stored.columns;
    // A step never crosses the end of a span or of the panel.
    const int ends = stored.span | columns | Isa::kMatrixRowBytes / kBytes;
    const int step_columns = ends & -ends;
    const int groups = ceil_div(product.tokens, kGroupTokens);
    const int size = product.tokens / groups;
    const int larger = product.tokens % groups;
    const int matrix_tokens = ceil_div(size + (larger != 0 ? 1 : 0), 2);
    Registers::shape(matrix_tokens, step_columns * kBytes);

    const int slab_words = kSlabColumns * product.column_bytes;
    const int slab_bytes = slab_words + kSlabColumns / stored.run_length * product.header_bytes;
    const int slab_steps = 2 * groups * kSlabColumns / step_columns;
    // In 256ths of a line.
    const int step_lines = (slab_bytes - slab_words / 4 * expand_lines) * 4 / slab_steps + 1;
    int owed = 0;
    ReadAhead ahead = product.ahead;
    ahead.next += smaller(slab_bytes, columns * product.column_bytes) + kPrefetchDistance / 2;

    Pending pending;
    for (int first = 0; first < columns; first += kSlabColumns) {
      stored.columns = smaller(kSlabColumns, columns - first);
      Chunk slab = stored;
      if (product.expand != nullptr) {
        product.expand(stored, operands, ahead, expand_lines);
        slab.words = operands;
        slab.words_gap = 0;
        if (product.expand_scales) slab.format = {};
      }
      for (int group = 0, token = 0; group < groups; ++group) {
        const int tokens = size + (group < larger ? 1 : 0);
        const int second = tokens - matrix_tokens;
        const std::byte* records = product.records + token * kRecordBytes;
        const std::byte* header = slab.header;
        const std::byte* words = slab.words;
        for (int begin = first; begin < first + slab.columns; begin += slab.span) {
          const int end = smaller(begin + slab.span, columns);
          const int share = ceil_div(kGroupTokens * step_columns, slab.span);
          for (int row = 0; row < kPanelRows; row += kRows) {
            Registers::zero();
            const std::byte* step_words = words + row * kWordBytes;
            for (int column = begin; column < end; column += step_columns) {
              const std::byte* inputs =
                  records + column / kChunk * product.chunk_stride + column % kChunk * kBytes;
              Registers::step(step_words, inputs, second);
              step_words += step_columns * kBytes * kPanelRows;
              owed += step_lines;
              ahead.fetch(owed >> 8);
              owed &= 255;
              pending.add(share);
            }
            pending.add(kGroupTokens);
            Registers::store(partial, second);
            const int last = end - 1;
            pending.partial = partial;
            pending.terms = records + last / kChunk * product.chunk_stride +
                            terms_offset(kOperand) +
                            (last % kChunk >> __builtin_ctz(slab.span)) * sizeof(SpanTerms);
            pending.sums = sums + token * kPanelRows + row;
            pending.tokens = tokens;
            pending.has_zeros = slab.format.has_zeros;
            decode_scales<Isa>(slab.format, header, row, pending.scales);
            if constexpr (kOperand == Operand::Int8) {
              pending.zeros[0] = decode_zeros<Isa>(slab.format, header, row, 1);
              pending.zeros[1] = decode_zeros<Isa>(slab.format, header, row + Isa::kLanes, 1);
            }
          }
          words += slab.span * kBytes * kPanelRows;
          if ((end & (slab.run_length - 1)) == 0) {
            header += slab.header_stride;
            words += slab.words_gap;
          }
        }
        token += tokens;
      }
      stored.words += slab_bytes;
      if (stored.run_length != kEndlessRun) stored.header += slab_bytes;
    }
    pending.add(kGroupTokens);
    Isa::release_matrices();
  }

 private:
  using Registers = MatrixRegisters<Isa, kOperand>;
  using Arithmetic = Products<Isa, kOperand>;
  using Partial = typename Arithmetic::Sums;
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;

  static constexpr int kBytes = operand_bytes(kOperand);
  static constexpr int kChunk = chunk_columns(kOperand);
  static constexpr int64_t kRecordBytes = record_bytes(kOperand);
  static constexpr int kGroupTokens = 2 * Isa::kMatrixRows;
  static constexpr int kRows = 2 * Isa::kLanes;

  /// The sums of a span, which vector units scale while the matrix unit works on the next.
  struct Pending {
    const Partial (*partial)[2] = nullptr;
    const std::byte* terms = nullptr;
    float* sums = nullptr;
    int tokens = 0;
    bool has_zeros = false;
    Floats scales[2] = {};
    Words zeros[2] = {};

    /// Finishes up to `count` tokens.
    SPRAT_INLINE void add(int count) {
      count = smaller(count, tokens);
      tokens -= count;
      for (; count > 0; --count, ++partial, terms += kRecordBytes, sums += kPanelRows) {
        const auto [scale, offset] = *reinterpret_cast<const SpanTerms*>(terms);
#pragma GCC unroll 2
        for (int v = 0; v < 2; ++v) {
          Partial sum = (*partial)[v];
          if constexpr (kOperand == Operand::Int8) {
            sum += has_zeros ? zeros[v] * offset : Isa::splat(offset);
          }
          float* out = sums + v * Isa::kLanes;
          Isa::store(Isa::multiply_add(Arithmetic::to_floats(sum) * scale, scales[v],
                                       load_unaligned<Floats>(out)),
                     out);
        }
      }
    }
  };
};

/// `KernelSet::spin_integers` and `spin_floats`.
template <class Isa, Operand kOperand>
int64_t spin_matrices(int64_t rounds) {
  using Registers = MatrixRegisters<Isa, kOperand>;
  // A round takes about as long as one of a vector unit.
  const int64_t steps = rounds / 4;
  Registers::shape(Isa::kMatrixRows, Isa::kMatrixRowBytes);
  for (int64_t step = 0; step < steps; ++step) {
    Registers::template multiply<0, 0>();
    Registers::template multiply<0, 1>();
    Registers::template multiply<1, 0>();
    Registers::template multiply<1, 1>();
  }
  Isa::release_matrices();
  return steps * 4 * Isa::kMatrixRows * Isa::kLanes * Isa::kMatrixRowBytes /
         operand_bytes(kOperand) * 2;
}

}  // namespace sprat::cpu
