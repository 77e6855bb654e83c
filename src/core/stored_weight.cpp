#include "core/stored_weight.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/arithmetic.h"
#include "core/convert.h"
#include "core/text.h"

namespace sprat {
namespace {

/// Keeps padded row and column numbers within 32 bits.
constexpr int64_t kLargestExtent = int64_t{1} << 24;
constexpr int64_t kRowsPerRead = 64;

bool is_finite(float value) { return std::abs(value) <= std::numeric_limits<float>::max(); }

/// Without an early exit, so that it vectorizes.
bool all_finite(std::span<const float> values) {
  int others = 0;
  for (const float value : values) others |= is_finite(value) ? 0 : 1;
  return others == 0;
}

/// How many blocks of `size` cover an axis, where 0 is the whole axis. Any size is safe.
int64_t block_count(int64_t extent, int64_t size) {
  return size == 0 || size >= extent ? 1 : ceil_div(extent, size);
}

void check_outline(const StoredWeight& weight) {
  check_extents(weight.name, weight.rows, weight.columns);
  if (weight.scheme.group_size < 0 || weight.scheme.block_rows < 0) {
    fail("{}: found scale blocks of {} by {}, needed sizes of 0 or more", weight.name,
         weight.scheme.block_rows, weight.scheme.group_size);
  }
  if (!weight.codes) fail("{}: the weight has no codes", weight.name);
}

void check_factors(const StoredWeight& weight, std::string_view role,
                   const std::vector<float>& factors, int64_t count) {
  if (!factors.empty() && std::ssize(factors) != count) {
    fail("{}: found {} {}s, needed {}", weight.name, factors.size(), role, count);
  }
  if (const auto bad = std::ranges::find_if_not(factors, is_finite); bad != factors.end()) {
    fail("{}: {} {} is {}, needed a finite value", weight.name, role, bad - factors.begin(), *bad);
  }
}

void check_scales(const StoredWeight& weight) {
  const ScaleGrid& grid = weight.scales;
  const std::string& name = grid.tensor.name.empty() ? weight.name : grid.tensor.name;
  const DType dtype = grid.tensor.dtype;
  if (!is_convertible(dtype)) {
    fail("{}: found {} scales, needed a floating-point type", name, to_string(dtype));
  }
  const int64_t block_rows = weight.scheme.block_rows;
  const int64_t blocks = block_count(weight.rows, block_rows);
  const int64_t groups = group_count(weight);
  const int64_t last =
      grid.offset + (blocks - 1) * grid.block_stride + (groups - 1) * grid.group_stride;
  if (grid.tensor.data == nullptr || last >= grid.tensor.elements() ||
      std::min({grid.offset, grid.block_stride, grid.group_stride}) < 0) {
    fail("{}: found scales of shape {}, needed {} by {}", name, to_string(grid.tensor.shape),
         blocks, groups);
  }
  // Scans along whichever axis is adjacent in memory, and blocks that lie in one place only once.
  const int64_t places = grid.block_stride == 0 ? 1 : blocks;
  const bool by_block = places == 1 || (groups > 1 && grid.group_stride <= grid.block_stride);
  std::vector<float> line(by_block ? groups : places);
  for (int64_t outer = 0; outer < (by_block ? places : groups); ++outer) {
    const int64_t first = grid.offset + outer * (by_block ? grid.block_stride : grid.group_stride);
    to_floats(grid.tensor.data + first * size_of(dtype), dtype, std::ssize(line), line.data(),
              by_block ? grid.group_stride : grid.block_stride);
    if (!all_finite(line)) {
      const auto bad = std::ranges::find_if_not(line, is_finite);
      const int64_t inner = bad - line.begin();
      fail("{}: the scale of row {}, group {} is {}, needed a finite value", name,
           (by_block ? outer : inner) * block_rows, by_block ? inner : outer, *bad);
    }
  }
}

/// Checks the group table, and returns whether it differs from natural order.
bool has_act_order(const StoredWeight& weight) {
  const std::vector<int32_t>& table = weight.column_groups;
  if (table.empty()) return false;
  if (std::ssize(table) != weight.columns) {
    fail("{}: found {} group indices, needed {}", weight.name, table.size(), weight.columns);
  }
  const int64_t groups = group_count(weight);
  bool scrambled = false;
  for (int64_t column = 0; column < weight.columns; ++column) {
    if (table[column] < 0 || table[column] >= groups) {
      fail("{}: input {} has group index {}, needed 0 to {}", weight.name, column, table[column],
           groups - 1);
    }
    scrambled |= groups > 1 && table[column] != column / weight.scheme.group_size;
  }
  return scrambled;
}

/// Checks the zero points, and returns whether any differs from the midpoint.
bool has_zero_points(const StoredWeight& weight) {
  if (!weight.zeros) return false;
  const Code code = weight.scheme.code;
  if (!is_integer(code)) {
    fail("{}: found zero points on {} codes, which have none", weight.name, to_string(code));
  }
  const int64_t groups = group_count(weight);
  std::vector<uint8_t> zeros;
  uint8_t lowest = 255;
  uint8_t highest = 0;
  for (int64_t row = 0; row < weight.rows; row += kRowsPerRead) {
    const Range rows{row, std::min(row + kRowsPerRead, weight.rows)};
    zeros.resize(rows.size() * groups);
    weight.zeros->read(rows, {0, groups}, zeros.data(), groups);
    for (const uint8_t zero : zeros) {
      lowest = std::min(lowest, zero);
      highest = std::max(highest, zero);
    }
  }
  if (highest >> bits_of(code) != 0) {
    fail("{}: found a zero point of {}, too large for {}", weight.name, int{highest},
         to_string(code));
  }
  return lowest != midpoint(code) || highest != midpoint(code);
}

void check_input_format(const StoredWeight& weight) {
  const InputFormat& input = weight.scheme.input;
  if (!input.is_quantized()) return;
  if (!is_finite(input.scale) || input.scale <= 0) {
    fail("{}: the input scale is {}, needed a finite value above 0", weight.name, input.scale);
  }
  if (std::isnan(input.max_magnitude) || input.max_magnitude < 0) {
    fail("{}: the input cap is {}, needed 0 or more", weight.name, input.max_magnitude);
  }
  if (input.scaling == InputFormat::Scaling::PerGroup && input.group_size < 1) {
    fail("{}: found input groups of {}, needed 1 or more", weight.name, input.group_size);
  }
  if (input.asymmetric && input.type != InputFormat::Type::Int8) {
    fail("{}: found {} inputs; only int8 has a zero point", weight.name, to_string(input));
  }
  if (input.zero_point != (input.asymmetric ? std::clamp(input.zero_point, -128, 127) : 0)) {
    fail("{}: an input zero point of {} does not fit {}", weight.name, input.zero_point,
         to_string(input));
  }
}

}  // namespace

void check_extents(std::string_view name, int64_t rows, int64_t columns) {
  if (std::min(rows, columns) < 1 || std::max(rows, columns) > kLargestExtent) {
    fail("{}: found a [{}, {}] weight, needed 1 to {} rows and columns", name, rows, columns,
         kLargestExtent);
  }
}

int64_t group_count(const StoredWeight& weight) {
  return block_count(weight.columns, weight.scheme.group_size);
}

StoredWeight validated(StoredWeight weight) {
  check_outline(weight);
  check_input_format(weight);
  check_factors(weight, "input factor", weight.input_scales, weight.columns);
  check_factors(weight, "global scale", weight.row_scales,
                weight.row_scales.size() == 1 ? 1 : weight.rows);
  Scheme& scheme = weight.scheme;
  if (is_plain(scheme.code)) {
    scheme = {.code = scheme.code, .input = scheme.input};
  } else {
    check_scales(weight);
    scheme.scale_type = weight.scales.tensor.dtype;
  }
  scheme.act_order = has_act_order(weight);
  if (!scheme.act_order) weight.column_groups = std::vector<int32_t>();  // `{}` keeps its memory.
  scheme.zero_points = has_zero_points(weight);
  if (!scheme.zero_points) weight.zeros = nullptr;
  return weight;
}

}  // namespace sprat
