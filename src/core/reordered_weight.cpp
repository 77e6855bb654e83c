// Weights whose rows or columns are another's, in another order. Codes are still read lazily.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/stored_weight.h"
#include "core/text.h"
#include "sprat/weight.h"

namespace sprat {
namespace {

class GatheredRows final : public CodeSource {
 public:
  GatheredRows(std::shared_ptr<const CodeSource> source, std::vector<int32_t> rows)
      : source_(std::move(source)), rows_(std::move(rows)) {}

  void read(Range rows, Range columns, uint8_t* out, int64_t out_stride) const override {
    for (int64_t row = rows.begin; row < rows.end; ++row, out += out_stride) {
      source_->read({rows_[row], rows_[row] + 1}, columns, out, out_stride);
    }
  }

 private:
  std::shared_ptr<const CodeSource> source_;
  std::vector<int32_t> rows_;
};

/// For codes of one byte.
class GatheredColumns final : public CodeSource {
 public:
  GatheredColumns(std::shared_ptr<const CodeSource> source, std::vector<int32_t> columns)
      : source_(std::move(source)), columns_(std::move(columns)) {}

  void read(Range rows, Range columns, uint8_t* out, int64_t out_stride) const override {
    constexpr int64_t kBandRows = 64;
    if (columns.size() == 0) return;
    const auto wanted = std::span(columns_).subspan(columns.begin, columns.size());
    const auto [first, last] = std::ranges::minmax(wanted);
    const Range spanned{first, last + 1};
    std::vector<uint8_t> codes(std::min(kBandRows, rows.size()) * spanned.size());
    for (int64_t begin = rows.begin; begin < rows.end; begin += kBandRows) {
      const Range band{begin, std::min(begin + kBandRows, rows.end)};
      source_->read(band, spanned, codes.data(), spanned.size());
      for (int64_t row = 0; row < band.size(); ++row, out += out_stride) {
        const uint8_t* from = &codes[row * spanned.size()];
        std::ranges::transform(wanted, out, [&](int32_t k) { return from[k - spanned.begin]; });
      }
    }
  }

 private:
  std::shared_ptr<const CodeSource> source_;
  std::vector<int32_t> columns_;
};

template <class T>
std::vector<T> gathered(const std::vector<T>& values, std::span<const int32_t> indices) {
  std::vector<T> chosen(values.empty() ? 0 : indices.size());
  for (size_t i = 0; i < chosen.size(); ++i) chosen[i] = values[indices[i]];
  return chosen;
}

/// A copy of the scales of `rows`, one block for each.
ScaleGrid gathered_scales(const StoredWeight& weight, std::span<const int32_t> rows) {
  const ScaleGrid& grid = weight.scales;
  const int64_t groups = group_count(weight);
  const int size = size_of(grid.tensor.dtype);
  std::vector<std::byte> bytes(rows.size() * groups * size);
  std::byte* out = bytes.data();
  for (const int32_t row : rows) {
    const int64_t first = grid.offset + row / weight.scheme.block_rows * grid.block_stride;
    for (int64_t group = 0; group < groups; ++group, out += size) {
      std::memcpy(out, grid.tensor.data + (first + group * grid.group_stride) * size, size);
    }
  }
  return {Tensor::owning(grid.tensor.dtype, {std::ssize(rows), groups}, std::move(bytes)), 0,
          groups, 1};
}

}  // namespace

Weight Weight::select_rows(std::span<const int32_t> rows) const {
  std::vector<int32_t> sources;
  for (const int32_t row : rows) {
    if (row < 0 || row >= this->rows()) {
      fail("{}: cannot take row {} of {}", name(), row, this->rows());
    }
    sources.push_back(static_cast<int32_t>(rows_.begin + row));
  }
  StoredWeight stored = *stored_;
  stored.rows = std::ssize(rows);
  stored.nbytes =
      std::llround(static_cast<double>(stored_->nbytes) * static_cast<double>(stored.rows) /
                   static_cast<double>(stored_->rows));
  stored.codes = std::make_shared<GatheredRows>(stored.codes, sources);
  if (stored.zeros) stored.zeros = std::make_shared<GatheredRows>(stored.zeros, sources);
  if (stored.row_scales.size() > 1) stored.row_scales = gathered(stored.row_scales, sources);
  if (!is_plain(scheme().code) && scheme().block_rows != 0) {
    stored.scales = gathered_scales(*stored_, sources);
    stored.scheme.block_rows = 1;
  }
  return Weight(std::move(stored)).slice({0, std::ssize(rows)}, columns_);
}

std::vector<int32_t> Weight::group_order() const {
  const std::vector<int32_t> group_of = column_groups();
  std::vector<int32_t> order(group_of.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t column) { return group_of[column]; });
  return order;
}

Weight Weight::in_group_order() const {
  const std::vector<int32_t> order = group_order();
  if (std::ranges::is_sorted(order)) return *this;
  std::vector<int32_t> sources(stored_->columns);
  std::iota(sources.begin(), sources.end(), 0);  // Columns outside this view stay where they are.
  for (int64_t k = 0; k < columns(); ++k) {
    sources[columns_.begin + k] = static_cast<int32_t>(columns_.begin + order[k]);
  }
  StoredWeight stored = *stored_;
  stored.column_groups = gathered(stored.column_groups, sources);
  stored.input_scales = gathered(stored.input_scales, sources);
  stored.codes = std::make_shared<GatheredColumns>(stored.codes, std::move(sources));
  return Weight(std::move(stored)).slice(rows_, columns_);
}

}  // namespace sprat
