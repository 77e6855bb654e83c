#pragma once

// Random weights of every scheme, for the tests of any device.

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "core/convert.h"
#include "core/row_major_codes.h"
#include "core/small_floats.h"
#include "sprat/weight.h"
#include "support/dice.h"
#include "support/matrices.h"

namespace sprat::test {

/// `values`, rounded to `dtype`.
inline Tensor tensor_of(DType dtype, std::vector<int64_t> shape, std::span<const float> values) {
  std::vector<uint8_t> bytes(values.size() * size_of(dtype));
  from_floats(values.data(), std::ssize(values), dtype, bytes.data());
  return Tensor::owning(dtype, std::move(shape), std::move(bytes));
}

/// A matrix of codes that take a byte each.
inline std::shared_ptr<const CodeSource> byte_codes(std::vector<uint8_t> codes, int64_t columns) {
  const int64_t rows = std::ssize(codes) / columns;
  return row_major_codes(Tensor::owning(DType::U8, {rows, columns}, std::move(codes)),
                         {.bits = 8, .row_bytes = columns});
}

struct WeightOptions {
  bool input_scales = false;
  std::span<const int64_t> zeroed_columns{};  ///< Their weights are exactly 0.
};

namespace detail {

inline void draw_plain(Dice& dice, const WeightOptions& options, StoredWeight& weight) {
  std::vector<float> values(weight.rows * weight.columns);
  for (float& value : values) value = dice.normal() / 16;
  for (const int64_t column : options.zeroed_columns) {
    for (int64_t row = 0; row < weight.rows; ++row) values[row * weight.columns + column] = 0;
  }
  const Code code = weight.scheme.code;
  const DType half = code == Code::F16 ? DType::F16 : DType::BF16;
  const Tensor matrix =
      tensor_of(code == Code::F32 ? DType::F32 : half, {weight.rows, weight.columns}, values);
  weight.codes =
      row_major_codes(matrix, {.bits = bits_of(code), .row_bytes = matrix.nbytes() / weight.rows});
  weight.nbytes = matrix.nbytes();
}

/// Every code but NaN is equally likely, so the extremes are common.
inline std::vector<uint8_t> draw_codes(Dice& dice, Code code, int64_t count) {
  std::vector<uint8_t> codes(count);
  for (uint8_t& drawn : codes) {
    drawn = static_cast<uint8_t>(dice.roll(0, (1 << bits_of(code)) - 1));
    if (code == Code::E4M3 && is_e4m3_nan(drawn)) drawn = 0;
  }
  return codes;
}

/// Scales span a factor of 8. They bring weights to about 0.1, with a global scale where their own
/// type could not.
inline void draw_scales(Dice& dice, int64_t groups, StoredWeight& weight) {
  const Scheme& scheme = weight.scheme;
  const int64_t blocks = scheme.block_rows == 0 ? 1 : ceil_div(weight.rows, scheme.block_rows);
  float typical = scheme.code == Code::E4M3 ? 0x1p-10F : power_of_two(-1 - bits_of(scheme.code));
  if (scheme.scale_type == DType::E4M3) {
    weight.row_scales = {typical * dice.uniform(0.5F, 1) / 64};
    typical = 64;
  }
  std::vector<float> scales(blocks * groups);
  for (float& scale : scales) {
    scale = typical * power_of_two(static_cast<int>(dice.roll(-1, 1)));
    if (scheme.scale_type != DType::E8M0) scale *= dice.uniform(1, 2);
  }
  weight.scales = {tensor_of(scheme.scale_type, {blocks, groups}, scales), 0, groups, 1};
  weight.nbytes += weight.scales.tensor.nbytes();
}

inline void draw_quantized(Dice& dice, const WeightOptions& options, StoredWeight& weight) {
  const Scheme& scheme = weight.scheme;
  const int64_t group_size = scheme.group_size == 0 ? weight.columns : scheme.group_size;
  const int64_t groups = ceil_div(weight.columns, group_size);
  std::vector<int32_t> group_of(weight.columns);
  for (int64_t k = 0; k < weight.columns; ++k) group_of[k] = static_cast<int32_t>(k / group_size);
  if (scheme.act_order) {
    dice.shuffle(group_of);
    weight.column_groups = group_of;
  }
  std::vector<uint8_t> zeros(weight.rows * groups, midpoint(scheme.code));
  if (scheme.zero_points) {
    zeros = draw_codes(dice, scheme.code, weight.rows * groups);
    weight.zeros = byte_codes(zeros, groups);
  }
  std::vector<uint8_t> codes = draw_codes(dice, scheme.code, weight.rows * weight.columns);
  for (const int64_t column : options.zeroed_columns) {
    for (int64_t row = 0; row < weight.rows; ++row) {
      codes[row * weight.columns + column] = zeros[row * groups + group_of[column]];
    }
  }
  weight.codes = byte_codes(std::move(codes), weight.columns);
  weight.nbytes =
      weight.rows * (weight.columns + (scheme.zero_points ? groups : 0)) * bits_of(scheme.code) / 8;
  draw_scales(dice, groups, weight);
}

}  // namespace detail

/// Each group has a scale of its own, and `nbytes` is what a checkpoint would take.
inline StoredWeight random_stored_weight(Dice& dice, const Scheme& scheme, int64_t rows,
                                         int64_t columns, const WeightOptions& options = {}) {
  StoredWeight weight;
  weight.name = "random";
  weight.rows = rows;
  weight.columns = columns;
  weight.scheme = scheme;
  if (is_plain(scheme.code)) {
    detail::draw_plain(dice, options, weight);
  } else {
    detail::draw_quantized(dice, options, weight);
  }
  weight.input_scales.resize(options.input_scales ? columns : 0);
  for (float& factor : weight.input_scales) factor = dice.uniform(0.5F, 2);
  return weight;
}

inline Weight random_weight(Dice& dice, const Scheme& scheme, int64_t rows, int64_t columns,
                            const WeightOptions& options = {}) {
  return Weight(random_stored_weight(dice, scheme, rows, columns, options));
}

/// A weight whose outputs are its prepared inputs. Its groups only make the packer reorder columns.
inline Weight identity_weight(Dice& dice, const Scheme& scheme, int64_t size, bool input_scales) {
  StoredWeight stored =
      random_stored_weight(dice, scheme, size, size, {.input_scales = input_scales});
  if (scheme.code == Code::F32) {
    stored.codes =
        row_major_codes(tensor_of(DType::F32, {size, size}, identity(DType::F32, size).values()),
                        {.bits = 32, .row_bytes = 4 * size});
    return Weight(stored);
  }
  std::vector<uint8_t> codes(size * size, midpoint(scheme.code));
  for (int64_t i = 0; i < size; ++i) {
    codes[i * size + i] += scheme.code == Code::E4M3 ? float_to_e4m3(1) : 1;
  }
  stored.codes = byte_codes(codes, size);
  Tensor& scales = stored.scales.tensor;
  scales = tensor_of(scales.dtype, scales.shape, std::vector(scales.elements(), 1.0F));
  return Weight(stored);
}

}  // namespace sprat::test
