// Marlin's layouts, tensor by tensor.

#include "layouts/marlin.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/bit_stream.h"
#include "core/convert.h"
#include "core/marlin_order.h"
#include "core/text.h"
#include "layouts/rearrange.h"
#include "sprat/layouts.h"

namespace sprat::layouts {
namespace {

using marlin::kTileColumns;
using marlin::kTileFields;
using marlin::kTileRows;

/// `row_scale_source` permutes this many rows at a time.
constexpr int64_t kRowScaleBlock = 32;

std::span<const uint8_t> bytes_of(const Tensor& tensor) {
  return {reinterpret_cast<const uint8_t*>(tensor.data), static_cast<size_t>(tensor.nbytes())};
}

void check_fields(const Tensor& tensor, std::string_view role, int bits) {
  if (bits != 4 && bits != 8) {
    fail("{}: found a width of {} bits; Marlin takes 4 or 8", label(tensor, role), bits);
  }
  if (tensor.dtype != DType::U8 && (tensor.dtype != DType::E4M3 || bits != 8)) {
    fail("{}: found {}, needed uint8 with one {}-bit value in each", label(tensor, role),
         to_string(tensor.dtype), bits);
  }
  uint8_t largest = 0;
  for (const uint8_t field : bytes_of(tensor)) largest = std::max(largest, field);
  if (largest >> bits != 0) {
    fail("{}: found {}, too large for {} bits", label(tensor, role), int{largest}, bits);
  }
}

}  // namespace

Tensor repack_bands(std::vector<int64_t> shape, int bits, const BandReader& read,
                    Executor& executor) {
  const int64_t rows = shape.end()[-2];
  const int64_t columns = shape.end()[-1];
  const int64_t bands = rows / kTileRows;
  const int64_t lines = columns / kTileColumns;
  const int64_t tile_bytes = kTileFields * bits / 8;
  int64_t experts = 1;
  for (const int64_t size : std::span(shape).first(shape.size() - 2)) experts *= size;
  std::array<int64_t, kTileFields> offsets{};
  for (int field = 0; field < kTileFields; ++field) {
    const int source = marlin::code_source(field, bits);
    offsets[field] = source / kTileColumns * columns + source % kTileColumns;
  }

  std::vector<uint8_t> packed(experts * lines * bands * tile_bytes);
  executor.run(experts * bands, [&](int64_t task) {
    const int64_t expert = task / bands;
    const int64_t band = task % bands;
    std::vector<uint8_t> scratch;
    const uint8_t* codes = read(expert, {band * kTileRows, (band + 1) * kTileRows}, scratch);
    std::array<uint8_t, kTileFields> tile{};
    for (int64_t line = 0; line < lines; ++line, codes += kTileColumns) {
      std::ranges::transform(offsets, tile.begin(), [codes](int64_t at) { return codes[at]; });
      pack_codes(tile, bits, &packed[((expert * lines + line) * bands + band) * tile_bytes]);
    }
  });
  shape.end()[-2] = lines;
  shape.end()[-1] = bands * tile_bytes / size_of(DType::I32);
  return Tensor::owning(DType::I32, std::move(shape), std::move(packed));
}

Tensor kernel_scales(const Tensor& scales, float factor, DType dtype) {
  check_last_axes(scales, "scales", {});
  Tensor named = scales;
  named.name = label(scales, "scales");
  if (dtype != DType::F16 && dtype != DType::BF16) {
    fail("{}: Marlin computes in float16 or bfloat16, not {}", named.name, to_string(dtype));
  }
  std::vector<float> values = named.to_floats();
  for (float& value : values) value *= factor;
  std::vector<uint16_t> narrow(values.size());
  from_floats(values.data(), std::ssize(values), dtype, narrow.data());
  to_floats(narrow.data(), dtype, std::ssize(values), values.data());
  const auto bad = std::ranges::find_if_not(values, [](float v) { return std::isfinite(v); });
  if (bad != values.end()) {
    fail("{}: a scale of {}, times {}, does not fit {}", named.name,
         named.to_floats()[bad - values.begin()], factor, to_string(dtype));
  }
  return Tensor::owning(dtype, scales.shape, std::move(narrow));
}

Tensor marlin_repack(const Tensor& codes, int bits, Executor& executor) {
  check_last_axes(codes, "codes", {kTileRows, kTileColumns});
  check_fields(codes, "codes", bits);
  const auto read = [&](int64_t expert, Range rows, std::vector<uint8_t>& /*scratch*/) {
    return &bytes_of(codes)[(expert * extent(codes, -2) + rows.begin) * extent(codes, -1)];
  };
  return repack_bands(codes.shape, bits, read, executor);
}

Tensor marlin_permute_scales(const Tensor& scales) {
  check_last_axes(scales, "scales", {1, kTileRows});
  return permuted(scales, -1,
                  extent(scales, -2) > 1 ? marlin::group_scale_source : marlin::row_scale_source);
}

Tensor marlin_permute_bias(const Tensor& bias) {
  check_last_axes(bias, "bias", {kRowScaleBlock});
  return permuted(bias, -1, marlin::row_scale_source);
}

Tensor marlin_zero_points(const Tensor& zeros, int bits) {
  check_last_axes(zeros, "zero points", {1, kTileRows});
  check_fields(zeros, "zero points", bits);
  const Tensor fields = permuted(zeros, -1, [bits](int64_t field) {
    return marlin::group_scale_source(marlin::interleaved_source(field, bits));
  });
  std::vector<uint8_t> packed(fields.elements() * bits / 8);
  pack_codes(bytes_of(fields), bits, packed.data());
  return Tensor::owning(DType::I32, with_last_axes(zeros, {extent(zeros, -1) * bits / 32}),
                        std::move(packed));
}

Tensor marlin_fold_exponent_bias(const Tensor& scales, DType dtype) {
  // The type's exponent bias, 15 or 127, less E4M3's 7.
  return kernel_scales(scales, dtype == DType::F16 ? 0x1p8F : 0x1p120F, dtype);
}

}  // namespace sprat::layouts
