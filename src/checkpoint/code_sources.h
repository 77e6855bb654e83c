#pragma once

// Readers for codes that are not stored row by row. Their callers have checked the tensor's shape.

#include <memory>
#include <utility>

#include "core/arithmetic.h"
#include "sprat/weight.h"

namespace sprat::checkpoint {

/// The transpose of a row-major bit stream: in a matrix [elements, rows], each column of elements
/// is the bit stream of one row.
std::shared_ptr<const CodeSource> transposed_codes(Tensor matrix, int bits);

/// 4-bit codes in words [columns, rows / 8], where nibble i of word c belongs to row
/// 8c + (0, 2, 4, 6, 1, 3, 5, 7)[i].
std::shared_ptr<const CodeSource> interleaved_nibble_codes(Tensor matrix);

/// Rows `first`, `first + 2` and so on of another source.
std::shared_ptr<const CodeSource> alternate_rows(std::shared_ptr<const CodeSource> source,
                                                 int64_t first, int code_bytes);

/// Element `index` of a tensor of 32-bit words.
inline uint32_t word_at(const std::byte* words, int64_t index) {
  return load_unaligned<uint32_t>(words + 4 * index);
}

/// Field `index` of a bit stream whose word i is `word(i)`. A field may straddle two words.
template <class Words>
uint32_t stream_field(int64_t index, int bits, const Words& word) {
  const int64_t first_bit = index * bits;
  const int shift = static_cast<int>(first_bit & 31);
  uint32_t field = word(first_bit >> 5) >> shift;
  if (shift + bits > 32) field |= word((first_bit >> 5) + 1) << (32 - shift);
  return field & ((1U << bits) - 1);
}

/// Codes given by `formula(data, row, column)`, for zero points and rare layouts.
template <class Formula>
std::shared_ptr<const CodeSource> formula_codes(Tensor tensor, Formula formula) {
  class Source final : public CodeSource {
   public:
    Source(Tensor tensor, Formula formula) : tensor_(std::move(tensor)), formula_(formula) {}

    void read(Range rows, Range columns, uint8_t* out, int64_t out_stride) const override {
      // Local copies, because a store through `out` could otherwise change any member.
      const Formula formula = formula_;
      const std::byte* data = tensor_.data;
      for (int64_t row = rows.begin; row < rows.end; ++row, out += out_stride) {
        for (int64_t column = columns.begin; column < columns.end; ++column) {
          out[column - columns.begin] = static_cast<uint8_t>(formula(data, row, column));
        }
      }
    }

   private:
    Tensor tensor_;
    Formula formula_;
  };
  return std::make_shared<Source>(std::move(tensor), formula);
}

}  // namespace sprat::checkpoint
