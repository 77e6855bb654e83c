#include "sprat/weight.h"

#include <algorithm>
#include <utility>

#include "core/convert.h"
#include "core/row_major_codes.h"
#include "core/small_floats.h"
#include "core/stored_weight.h"
#include "core/text.h"

namespace sprat {
namespace {

constexpr int64_t kRowsPerTask = 32;

Range shifted(Range range, int64_t offset) { return {range.begin + offset, range.end + offset}; }

void check_cut(const Weight& weight, std::string_view axis, Range range, int64_t extent) {
  if (range.begin < 0 || range.end > extent || range.begin >= range.end) {
    fail("{}: cannot take {} {} to {} of {}; a slice is a non-empty range inside the weight",
         weight.name(), axis, range.begin, range.end, extent);
  }
}

/// value(code) for a row of unpacked codes.
void code_values(Code code, const uint8_t* codes, int64_t count, float* out) {
  switch (code) {
    case Code::F32: return to_floats(codes, DType::F32, count, out);
    case Code::F16: return to_floats(codes, DType::F16, count, out);
    case Code::BF16: return to_floats(codes, DType::BF16, count, out);
    case Code::E4M3: return to_floats(codes, DType::E4M3, count, out);
    case Code::E2M1:
      std::transform(codes, codes + count, out, [](uint8_t c) { return e2m1_to_float(c); });
      return;
    default: std::copy_n(codes, count, out);
  }
}

}  // namespace

Weight::Weight(StoredWeight stored)
    : stored_(std::make_shared<const StoredWeight>(validated(std::move(stored)))),
      rows_{0, stored_->rows},
      columns_{0, stored_->columns} {}

Weight Weight::plain(Tensor matrix) {
  StoredWeight stored;
  stored.name = matrix.name.empty() ? "weight" : matrix.name;
  if (matrix.shape.size() != 2 || !is_activation_type(matrix.dtype)) {
    fail("{}: found {} {}, needed a matrix of float32, float16 or bfloat16", stored.name,
         to_string(matrix.dtype), to_string(matrix.shape));
  }
  stored.rows = matrix.shape[0];
  stored.columns = matrix.shape[1];
  check_extents(stored.name, stored.rows, stored.columns);
  if (matrix.data == nullptr) fail("{}: the matrix has no data", stored.name);
  stored.nbytes = matrix.nbytes();
  stored.scheme.code = Code::F32;
  if (matrix.dtype == DType::F16) stored.scheme.code = Code::F16;
  if (matrix.dtype == DType::BF16) stored.scheme.code = Code::BF16;
  const RowMajorLayout layout{.bits = bits_of(stored.scheme.code),
                              .row_bytes = stored.columns * size_of(matrix.dtype)};
  stored.codes = row_major_codes(std::move(matrix), layout);
  return Weight(std::move(stored));
}

int64_t Weight::nbytes() const {
  const double share = static_cast<double>(rows() * columns()) /
                       static_cast<double>(stored_->rows * stored_->columns);
  return std::llround(share * static_cast<double>(stored_->nbytes));
}

Weight Weight::slice(Range rows, Range columns) const {
  check_cut(*this, "rows", rows, this->rows());
  check_cut(*this, "columns", columns, this->columns());
  Weight part = *this;
  part.rows_ = shifted(rows, rows_.begin);
  part.columns_ = shifted(columns, columns_.begin);
  return part;
}

void Weight::dequantize(std::span<float> out, Executor& executor) const {
  if (std::ssize(out) != rows() * columns()) {
    fail("{}: found room for {} values, needed {}", name(), out.size(), rows() * columns());
  }
  const std::vector<int32_t> group_of = column_groups();
  const Range used = groups();
  const int64_t group_size = used.size() == 1 ? stored_->columns : scheme().group_size;
  const int64_t first_group_end = group_size - columns_.begin % group_size;
  const int64_t row_bytes = columns() * unpacked_bytes(scheme().code);
  executor.run(ceil_div(rows(), kRowsPerTask), [&](int64_t task) {
    const Range band{task * kRowsPerTask, std::min((task + 1) * kRowsPerTask, rows())};
    std::vector<uint8_t> codes(band.size() * row_bytes);
    std::vector<uint8_t> zeros(band.size() * used.size());
    std::vector<float> scales(zeros.size());
    read_codes(band, {0, columns()}, codes.data(), row_bytes);
    read_zeros(band, used, zeros.data());
    read_scales(band, used, scales.data());
    for (int64_t row = 0; row < band.size(); ++row) {
      float* values = &out[(band.begin + row) * columns()];
      code_values(scheme().code, &codes[row * row_bytes], columns(), values);
      const float outer_scale = row_scale(band.begin + row);
      const auto apply = [&](int32_t group, int64_t begin, int64_t end) {
        const int64_t at = row * used.size() + group - used.begin;
        const auto zero = static_cast<float>(zeros[at]);
        const float scale = scales[at];
        for (int64_t k = begin; k < end; ++k) values[k] = (values[k] - zero) * scale * outer_scale;
      };
      if (scheme().act_order) {
        for (int64_t k = 0; k < columns(); ++k) apply(group_of[k], k, k + 1);
        continue;
      }
      // A group at a time, which vectorizes. Only the first and the last can be cut short.
      for (int64_t begin = 0, end = first_group_end; begin < columns(); end += group_size) {
        apply(group_of[begin], begin, std::min(end, columns()));
        begin = end;
      }
    }
  });
}

std::vector<float> Weight::dequantize() const {
  std::vector<float> values(rows() * columns());
  dequantize(values);
  return values;
}

std::span<const float> Weight::input_scales() const {
  const std::span<const float> all = stored_->input_scales;
  return all.empty() ? all : all.subspan(columns_.begin, columns());
}

std::vector<int32_t> Weight::column_groups() const {
  const std::vector<int32_t>& table = stored_->column_groups;
  if (!table.empty()) return {table.begin() + columns_.begin, table.begin() + columns_.end};
  std::vector<int32_t> group_of(columns());
  if (group_count(*stored_) == 1) return group_of;
  for (int64_t column = 0; column < columns(); ++column) {
    group_of[column] = static_cast<int32_t>((columns_.begin + column) / scheme().group_size);
  }
  return group_of;
}

Range Weight::groups() const {
  if (group_count(*stored_) == 1) return {0, 1};
  if (!scheme().act_order) {
    return {columns_.begin / scheme().group_size, ceil_div(columns_.end, scheme().group_size)};
  }
  const auto [first, last] =
      std::ranges::minmax(std::span(stored_->column_groups).subspan(columns_.begin, columns()));
  return {first, last + 1};
}

void Weight::read_codes(Range rows, Range columns, uint8_t* out, int64_t out_stride) const {
  stored_->codes->read(shifted(rows, rows_.begin), shifted(columns, columns_.begin), out,
                       out_stride);
}

void Weight::read_scales(Range rows, Range groups, float* out) const {
  if (is_plain(scheme().code)) {
    std::fill_n(out, rows.size() * groups.size(), 1.0F);
    return;
  }
  const ScaleGrid& grid = stored_->scales;
  if (scheme().block_rows == 1 && grid.block_stride == 1 && rows.size() > 1) {  // By group.
    std::vector<float> line(rows.size());
    for (int64_t group = groups.begin; group < groups.end; ++group, ++out) {
      const int64_t first = grid.offset + rows_.begin + rows.begin + group * grid.group_stride;
      to_floats(grid.tensor.data + first * size_of(grid.tensor.dtype), grid.tensor.dtype,
                rows.size(), line.data());
      for (int64_t row = 0; row < rows.size(); ++row) out[row * groups.size()] = line[row];
    }
    return;
  }
  for (int64_t row = rows.begin; row < rows.end; ++row, out += groups.size()) {
    const int64_t block = scheme().block_rows == 0 ? 0 : (rows_.begin + row) / scheme().block_rows;
    const int64_t first =
        grid.offset + block * grid.block_stride + groups.begin * grid.group_stride;
    to_floats(grid.tensor.data + first * size_of(grid.tensor.dtype), grid.tensor.dtype,
              groups.size(), out, grid.group_stride);
  }
}

void Weight::read_zeros(Range rows, Range groups, uint8_t* out) const {
  if (stored_->zeros) {
    stored_->zeros->read(shifted(rows, rows_.begin), groups, out, groups.size());
  } else {
    std::fill_n(out, rows.size() * groups.size(), static_cast<uint8_t>(midpoint(scheme().code)));
  }
}

float Weight::row_scale(int64_t row) const {
  const std::vector<float>& scales = stored_->row_scales;
  if (scales.empty()) return 1;
  return scales[scales.size() == 1 ? 0 : rows_.begin + row];
}

}  // namespace sprat
