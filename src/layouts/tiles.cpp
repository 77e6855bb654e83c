// The block-scale swizzle of CUTLASS and TensorRT-LLM, and TensorRT-LLM's row orders.

#include <algorithm>
#include <cstring>

#include "core/arithmetic.h"
#include "core/text.h"
#include "layouts/rearrange.h"
#include "sprat/layouts.h"

namespace sprat::layouts {
namespace {

constexpr int64_t kSwizzleRows = 128;
constexpr int64_t kSwizzleColumns = 4;

}  // namespace

Tensor swizzle_block_scales(const Tensor& scales) {
  check_last_axes(scales, "scales", {1, 1});
  const int64_t rows = extent(scales, -2);
  const int64_t columns = extent(scales, -1);
  const int64_t padded_rows = round_up(rows, kSwizzleRows);
  const int64_t padded_columns = round_up(columns, kSwizzleColumns);
  const int64_t size = size_of(scales.dtype);
  const int64_t lines = scales.elements() / columns;
  std::vector<std::byte> bytes(lines / rows * padded_rows * padded_columns * size);
  for (int64_t line = 0; line < lines; ++line) {
    const int64_t row = line / rows * padded_rows + line % rows;
    const int64_t in_tile = row % kSwizzleRows;
    // Within a tile, rows that are 32 apart are neighbours.
    const int64_t first =
        (row - in_tile) * padded_columns + (in_tile % 32 * 4 + in_tile / 32) * kSwizzleColumns;
    for (int64_t column = 0; column < columns; column += kSwizzleColumns) {
      std::memcpy(&bytes[(first + column * kSwizzleRows) * size],
                  scales.data + (line * columns + column) * size,
                  std::min(kSwizzleColumns, columns - column) * size);
    }
  }
  return Tensor::owning(scales.dtype, with_last_axes(scales, {padded_rows, padded_columns}),
                        std::move(bytes));
}

Tensor reorder_gated_rows(const Tensor& matrix) {
  check_last_axes(matrix, "matrix", {2, 1});
  const int64_t half = extent(matrix, -2) / 2;
  return permuted(matrix, -2, [half](int64_t row) { return row % 2 * half + row / 2; });
}

Tensor shuffle_rows(const Tensor& matrix, int64_t epilogue_tile) {
  if (epilogue_tile < 1) fail("found an epilogue tile of {}, needed 1 or more", epilogue_tile);
  const int64_t block = epilogue_tile % 128 == 0 ? 32 : 16;
  check_last_axes(matrix, "matrix", {block, 1});
  return permuted(matrix, -2, [block](int64_t row) {
    return row - row % block + row % 8 * (block / 8) + row % block / 8;
  });
}

Tensor shuffle_block_scales(const Tensor& scales, int64_t epilogue_tile) {
  check_last_axes(scales, "scales", {kSwizzleRows, 1});
  return swizzle_block_scales(shuffle_rows(scales, epilogue_tile));
}

}  // namespace sprat::layouts
