#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/row_major_codes.h"
#include "core/small_floats.h"
#include "sprat/weight.h"
#include "support/weights.h"

namespace sprat::core_test {

using test::byte_codes;
using test::Dice;

inline float value_of(Code code, uint8_t stored) {
  if (code == Code::E4M3) return e4m3_to_float(stored);
  return code == Code::E2M1 ? e2m1_to_float(stored) : static_cast<float>(stored);
}

/// A weight, and its values worked out element by element.
struct Sample {
  StoredWeight stored;
  std::vector<float> dense;
};

/// Scales have few digits, so that every product is exact in any order.
inline Sample sample_weight(Dice& dice, int64_t rows, int64_t columns, Scheme scheme) {
  const int64_t group_size = scheme.group_size == 0 ? columns : scheme.group_size;
  const int64_t block_rows = scheme.block_rows == 0 ? rows : scheme.block_rows;
  const int64_t groups = ceil_div(columns, group_size);
  const int64_t blocks = ceil_div(rows, block_rows);
  const auto any_code = [&] {
    const auto code = static_cast<uint8_t>(dice.roll(0, (1 << bits_of(scheme.code)) - 1));
    return scheme.code == Code::E4M3 && is_e4m3_nan(code) ? uint8_t{0} : code;
  };
  const auto any_scale = [&] { return static_cast<float>(dice.roll(-99, 99)) / 64; };

  StoredWeight stored;
  stored.name = "sample";
  stored.rows = rows;
  stored.columns = columns;
  stored.scheme = scheme;
  stored.nbytes = rows * columns;
  std::vector<uint8_t> codes(rows * columns);
  std::ranges::generate(codes, any_code);
  stored.codes = byte_codes(codes, columns);
  std::vector<uint8_t> zeros(rows * groups, midpoint(scheme.code));
  if (scheme.zero_points) std::ranges::generate(zeros, any_code);
  if (scheme.zero_points) stored.zeros = byte_codes(zeros, groups);
  std::vector<float> scales(1 + blocks * groups);
  std::ranges::generate(scales, any_scale);
  const bool transposed = dice.flip();
  stored.scales = {Tensor::owning(DType::F32, {std::ssize(scales)}, scales), 1,
                   transposed ? 1 : groups, transposed ? blocks : 1};
  stored.row_scales.resize(dice.pick<int64_t>({0, 1, rows}));
  std::ranges::generate(stored.row_scales, any_scale);
  std::vector<int32_t> group_of(columns);
  for (int64_t k = 0; k < columns; ++k) group_of[k] = static_cast<int32_t>(k / group_size);
  if (scheme.act_order) dice.shuffle(group_of);
  if (scheme.act_order) stored.column_groups = group_of;

  std::vector<float> dense;
  for (int64_t n = 0; n < rows; ++n) {
    const float row_scale =
        stored.row_scales.empty() ? 1 : stored.row_scales[n % std::ssize(stored.row_scales)];
    for (int64_t k = 0; k < columns; ++k) {
      const float scale = scales[1 + n / block_rows * stored.scales.block_stride +
                                 group_of[k] * stored.scales.group_stride];
      const auto zero = static_cast<float>(zeros[n * groups + group_of[k]]);
      dense.push_back((value_of(scheme.code, codes[n * columns + k]) - zero) * scale * row_scale);
    }
  }
  return {stored, dense};
}

inline Scheme sample_scheme(Dice& dice) {
  using enum Code;
  const Code code = dice.pick({Int2, Int3, Int4, Int8, E2M1, E4M3});
  return {.code = code,
          .group_size = dice.pick({0, 7, 16, 32, 48, 128}),
          .block_rows = dice.pick({0, 1, 1, 5}),
          .zero_points = is_integer(code) && dice.flip(),
          .act_order = dice.flip()};
}

/// Part of a row-major matrix.
inline std::vector<float> cut(const std::vector<float>& dense, int64_t width, Range rows,
                              Range columns) {
  std::vector<float> part;
  for (int64_t n = rows.begin; n < rows.end; ++n) {
    for (int64_t k = columns.begin; k < columns.end; ++k) part.push_back(dense[n * width + k]);
  }
  return part;
}

}  // namespace sprat::core_test
