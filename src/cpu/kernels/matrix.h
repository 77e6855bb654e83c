#pragma once

// The multiplication kernel for a matrix unit. Sixteen slices of a panel already are a matrix of
// weights, and sixteen records a matrix of inputs, so both are loaded where they lie.

#include "cpu/kernels/products.h"
#include "cpu/kernels/scales.h"

namespace sprat::cpu {

/// Two matrices of inputs times two of weights make four of sums, which fills the registers.
template <class Isa, Operand kOperand>
struct MatrixRegisters {
  static constexpr int kInputs = 4;  ///< The first of two registers. Sums come before.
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

  /// The second matrix of inputs starts `second` tokens after the first. With 0, there is none.
  SPRAT_INLINE static void step(const std::byte* words, int64_t stride, const std::byte* inputs,
                                int second) {
    constexpr int64_t kRecordBytes = record_bytes(kOperand);
    Isa::template load_matrix<kWeights>(words, stride);
    Isa::template stream_matrix<kInputs>(inputs, kRecordBytes);
    multiply<0, 0>();
    Isa::template load_matrix<kWeights + 1>(words + Isa::kMatrixRowBytes, stride);
    multiply<0, 1>();
    if (second == 0) return;
    Isa::template stream_matrix<kInputs + 1>(inputs + second * kRecordBytes, kRecordBytes);
    multiply<1, 0>();
    multiply<1, 1>();
  }

  template <class Vector>
  SPRAT_INLINE static void store(Vector (*sums)[2], int second) {
    Isa::template store_matrix<0>(&sums[0][0], sizeof(*sums));
    Isa::template store_matrix<1>(&sums[0][1], sizeof(*sums));
    if (second == 0) return;
    Isa::template store_matrix<2>(&sums[second][0], sizeof(*sums));
    Isa::template store_matrix<3>(&sums[second][1], sizeof(*sums));
  }
};

/// Goes through a panel in slabs: half of its rows, for as many columns as stay in the first-level
/// cache while groups of up to 32 tokens stream past them.
template <class Isa, Operand kOperand>
class MatrixKernel {
 public:
  static constexpr int kSlabBytes = 16 << 10;
  static constexpr int kSlabColumns = kSlabBytes / kMatrixPanelRows / operand_bytes(kOperand);

  /// `Multiplier::matrix`.
  static void multiply(const PanelProduct& product, float* sums) {
    alignas(kCacheLine) std::byte operands[kSlabBytes];
    Partial partial[kGroupTokens][2];
    MatrixKernel kernel(product, partial);
    Chunk stored = product.weights;
    stored.prefetch_step = kExpandPrefetchStep;
    for (int first = 0; first < product.weights.columns; first += kSlabColumns) {
      stored.columns = smaller(kSlabColumns, product.weights.columns - first);
      const std::byte* records = product.records + first / kChunk * product.chunk_stride;
      for (int row = 0; row < kPanelRows; row += kMatrixPanelRows) {
        const Chunk slab = kernel.load_slab(product, stored, row, operands);
        for (int token = 0; token < product.tokens; token += 2 * kernel.matrix_tokens_) {
          kernel.add_group(slab, row, records, token, sums);
        }
      }
      stored.words += stored_bytes(product);
      if (stored.run_length != kEndlessRun) stored.header += stored_bytes(product);
    }
    kernel.finish(kGroupTokens);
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
  static constexpr unsigned kChunkBytes = terms_offset(kOperand);
  static constexpr int64_t kRecordBytes = record_bytes(kOperand);
  static constexpr int kGroupTokens = 2 * kMatrixTokens;
  /// Each slice is expanded in two halves, so this fetches half of the stream. Products fetch the
  /// rest.
  static constexpr int kExpandPrefetchStep = kSliceBytes / 4;
  static_assert(kMatrixTokens == Isa::kMatrixRows && kMatrixPanelRows == 2 * Isa::kLanes);
  static_assert(kSlabColumns % kChunk == 0);

  static constexpr SpanTerms kNoTerms{.scale = 1, .offset = 0};

  /// The sums of a span, which the vector units scale while the matrix unit works on the next.
  struct Pending {
    const Partial (*partial)[2] = nullptr;
    const std::byte* terms = nullptr;
    float* sums = nullptr;
    int tokens = 0;
    bool has_zeros = false;
    Floats scales[2] = {};
    Words zeros[2] = {};
  };

  SPRAT_INLINE MatrixKernel(const PanelProduct& product, Partial (*partial)[2])
      : partial_(partial),
        chunk_stride_(product.chunk_stride),
        words_stride_((product.expand == nullptr ? kPanelRows : kMatrixPanelRows) * kWordBytes),
        terms_stride_(product.has_terms ? kRecordBytes : 0),
        tokens_(product.tokens),
        matrix_tokens_(ceil_div(tokens_, ceil_div(tokens_, kMatrixTokens))),
        ahead_(product.ahead) {
    // A step never crosses the end of a span or of the panel.
    const int ends =
        (product.weights.span | product.weights.columns) * kBytes | Isa::kMatrixRowBytes;
    depth_ = ends & -ends;
    step_tokens_ = ceil_div(2 * matrix_tokens_ * depth_, product.weights.span * kBytes);
    Registers::shape(matrix_tokens_, depth_);

    const int groups = ceil_div(tokens_, 2 * matrix_tokens_);
    const int steps = 2 * groups * kSlabColumns * kBytes / depth_;
    const int slices =
        product.expand == nullptr ? 0 : kSlabColumns * product.column_bytes / kSliceBytes;
    prefetch_step_ = ceil_div(stored_bytes(product) - 2 * slices * kExpandPrefetchStep, steps);
    ahead_.next += stored_bytes(product) + kPrefetchDistance / 2;
  }

  /// Of the two slabs that share their columns.
  SPRAT_INLINE static int stored_bytes(const PanelProduct& product) {
    return kSlabColumns * product.column_bytes +
           kSlabColumns / product.weights.run_length * product.header_bytes;
  }

  /// The operands of the rows from `row`, where they lie or expanded into `operands`.
  SPRAT_INLINE Chunk load_slab(const PanelProduct& product, const Chunk& stored, int row,
                               std::byte* operands) {
    Chunk slab = stored;
    if (product.expand == nullptr) {
      slab.words += row * kWordBytes;
      return slab;
    }
    ReadAhead ahead = ahead_;  // A member whose address escaped would keep them all in memory.
    product.expand(stored, row, operands, ahead);
    ahead_ = ahead;
    slab.words = operands;
    slab.words_gap = 0;
    if (product.expand_scales) slab.format = {};
    return slab;
  }

  /// Multiplies a slab by the group that starts at `token`. A last matrix that would be short
  /// starts earlier instead, and repeats some tokens.
  SPRAT_INLINE void add_group(const Chunk& slab, int row, const std::byte* records, int token,
                              float* sums) {
    const int count = smaller(2 * matrix_tokens_, tokens_ - token);
    const int repeated = matrix_tokens_ - smaller(matrix_tokens_, count);
    const int second = count + repeated - matrix_tokens_;
    const int64_t step_bytes = depth_ / kWordBytes * words_stride_;
    records += token * kRecordBytes;
    const std::byte* header = slab.header;
    const std::byte* words = slab.words;
    for (int column = 0; column < slab.columns;) {
      unsigned at = column * kBytes;
      column = smaller(column + slab.span, slab.columns);
      Registers::zero();
      for (const unsigned end = column * kBytes; at < end; at += depth_) {
        const std::byte* inputs = records + at / kChunkBytes * chunk_stride_ + at % kChunkBytes;
        Registers::step(words, words_stride_, inputs - repeated * kRecordBytes, second);
        words += step_bytes;
        ahead_.advance(prefetch_step_);
        finish(step_tokens_);
      }
      finish(kGroupTokens);
      Registers::store(partial_, second);

      pending_ = {.partial = partial_ + repeated,
                  .terms = terms_of(records, column - 1, slab.span),
                  .sums = sums + token * kPanelRows + row,
                  .tokens = count,
                  .has_zeros = slab.format.has_zeros,
                  .zeros = {decode_zeros<Isa>(slab.format, header, row, 1),
                            decode_zeros<Isa>(slab.format, header, row + Isa::kLanes, 1)}};
      decode_scales<Isa>(slab.format, header, row, pending_.scales);
      if ((column & (slab.run_length - 1)) == 0) {
        header += slab.header_stride;
        words += slab.words_gap;
      }
    }
  }

  /// Of the span that ends with column `last`.
  SPRAT_INLINE const std::byte* terms_of(const std::byte* records, unsigned last, int span) const {
    if (terms_stride_ == 0) return reinterpret_cast<const std::byte*>(&kNoTerms);
    return records + last / kChunk * chunk_stride_ + terms_offset(kOperand) +
           (last % kChunk >> __builtin_ctz(span)) * sizeof(SpanTerms);
  }

  /// Scales and adds the pending sums of up to `count` tokens.
  SPRAT_INLINE void finish(int count) {
    auto& [partial, terms, sums, tokens, has_zeros, scales, zeros] = pending_;
    count = smaller(count, tokens);
    tokens -= count;
    for (; count > 0; --count, ++partial, terms += terms_stride_, sums += kPanelRows) {
      const auto [scale, offset] = *reinterpret_cast<const SpanTerms*>(terms);
#pragma GCC unroll 2
      for (int v = 0; v < 2; ++v) {
        Partial sum = (*partial)[v];
        if constexpr (kOperand == Operand::Int8) {
          sum += has_zeros ? Arithmetic::multiples(offset, zeros[v]) : Isa::splat(offset);
        }
        add_product<Isa>(Arithmetic::to_floats(sum) * scale, scales[v], sums + v * Isa::kLanes);
      }
    }
  }

  Partial (*partial_)[2];
  int64_t chunk_stride_;
  int64_t words_stride_;
  int64_t terms_stride_;  ///< 0 if all tokens take `kNoTerms`.
  int tokens_;
  int matrix_tokens_;    ///< The tokens, shared out evenly among the fewest matrices.
  int depth_ = 0;        ///< Bytes of each record in a step.
  int step_tokens_ = 0;  ///< How many pending tokens each step finishes.
  int prefetch_step_ = 0;
  ReadAhead ahead_;
  Pending pending_;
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
