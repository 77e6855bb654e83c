// From a `Weight` of any dialect to all that a Marlin kernel takes.

#include <algorithm>
#include <numeric>

#include "core/marlin_order.h"
#include "core/text.h"
#include "layouts/marlin.h"
#include "sprat/layouts.h"

namespace sprat::layouts {
namespace {

bool has_act_order(const Weight& weight) {
  return weight.scheme().act_order && weight.groups().size() > 1;
}

void check_weight(const Weight& weight) {
  const Scheme& scheme = weight.scheme();
  if (scheme.code != Code::Int4 && scheme.code != Code::Int8 && scheme.code != Code::E4M3) {
    fail("{}: found {} codes; Marlin's layout is for int4, int8 and e4m3", weight.name(),
         to_string(scheme.code));
  }
  if (weight.rows() % marlin::kTileRows != 0 || weight.columns() % marlin::kTileColumns != 0) {
    fail("{}: found a [{}, {}] weight; Marlin needs multiples of [{}, {}]", weight.name(),
         weight.rows(), weight.columns(), marlin::kTileRows, marlin::kTileColumns);
  }
  const int64_t groups = weight.groups().size();
  if (groups > 1 && !scheme.act_order && groups * scheme.group_size != weight.columns()) {
    fail("{}: its {} columns lie in {} groups of {}; Marlin needs whole groups", weight.name(),
         weight.columns(), groups, scheme.group_size);
  }
  if (!weight.input_scales().empty()) {
    fail("{}: the weight scales its inputs, which Marlin's layout cannot hold", weight.name());
  }
}

void check_experts(std::span<const Weight> experts) {
  if (experts.empty()) fail("Marlin's layout needs at least one expert");
  const auto outline = [](const Weight& weight) {
    return text("{} [{}, {}] in {} groups", to_string(weight.scheme().code), weight.rows(),
                weight.columns(), weight.groups().size());
  };
  for (const Weight& expert : experts) {
    check_weight(expert);
    if (outline(expert) != outline(experts.front())) {
      fail("cannot stack {}, which is {}, with {}, which is {}", expert.name(), outline(expert),
           experts.front().name(), outline(experts.front()));
    }
  }
}

/// [experts, groups, rows], from `read_row(weight, row, its groups, a value for each)`.
template <class T, class RowReader>
Tensor by_group(std::span<const Weight> experts, DType dtype, RowReader read_row) {
  const int64_t rows = experts.front().rows();
  const int64_t groups = experts.front().groups().size();
  std::vector<T> values(experts.size() * groups * rows);
  std::vector<T> line(groups);
  for (int64_t expert = 0; expert < std::ssize(experts); ++expert) {
    const Range used = experts[expert].groups();
    for (int64_t row = 0; row < rows; ++row) {
      read_row(experts[expert], row, used, line);
      for (int64_t group = 0; group < groups; ++group) {
        values[(expert * groups + group) * rows + row] = line[group];
      }
    }
  }
  Tensor tensor = Tensor::owning(dtype, {std::ssize(experts), groups, rows}, std::move(values));
  tensor.name = experts.front().name();
  return tensor;
}

Tensor scales_of(std::span<const Weight> experts, DType dtype) {
  const Tensor scales = by_group<float>(
      experts, DType::F32, [](const Weight& weight, int64_t row, Range groups, auto& line) {
        weight.read_scales({row, row + 1}, groups, line.data());
        const float row_scale = weight.row_scale(row);
        for (float& scale : line) scale *= row_scale;
      });
  const bool is_fp8 = experts.front().scheme().code == Code::E4M3;
  return marlin_permute_scales(is_fp8 ? marlin_fold_exponent_bias(scales, dtype)
                                      : kernel_scales(scales, 1, dtype));
}

Tensor zeros_of(std::span<const Weight> experts) {
  const Tensor zeros = by_group<uint8_t>(
      experts, DType::U8, [](const Weight& weight, int64_t row, Range groups, auto& line) {
        weight.read_zeros({row, row + 1}, groups, line.data());
      });
  return marlin_zero_points(zeros, bits_of(experts.front().scheme().code));
}

/// Each expert's columns sorted by group, one expert after another.
struct SortedColumns {
  std::vector<int32_t> order;
  std::vector<int32_t> groups;  ///< Counted from the expert's first.
};

SortedColumns sort_columns(std::span<const Weight> experts) {
  SortedColumns sorted;
  for (const Weight& expert : experts) {
    const std::vector<int32_t> group_of = expert.column_groups();
    std::vector<int32_t> order(group_of.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int32_t column) { return group_of[column]; });
    for (const int32_t column : order) {
      sorted.order.push_back(column);
      sorted.groups.push_back(group_of[column] - group_of[order.front()]);
    }
  }
  return sorted;
}

/// `order` is empty for natural order.
Tensor codes_of(std::span<const Weight> experts, std::span<const int32_t> order,
                Executor& executor) {
  const Weight& first = experts.front();
  const int64_t columns = first.columns();
  const auto read = [&](int64_t expert, Range rows, std::vector<uint8_t>& band) {
    band.resize(rows.size() * columns);
    experts[expert].read_codes(rows, {0, columns}, band.data(), columns);
    std::vector<uint8_t> natural;
    for (auto row = band.begin(); !order.empty() && row != band.end(); row += columns) {
      natural.assign(row, row + columns);
      std::ranges::transform(order.subspan(expert * columns, columns), row,
                             [codes = natural.data()](int32_t column) { return codes[column]; });
    }
    return band.data();
  };
  return repack_bands({std::ssize(experts), first.rows(), columns}, bits_of(first.scheme().code),
                      read, executor);
}

}  // namespace

MarlinWeight to_marlin(std::span<const Weight> experts, DType dtype, Executor& executor) {
  check_experts(experts);
  MarlinWeight result;
  result.scales = scales_of(experts, dtype);
  if (std::ranges::any_of(experts, [](const Weight& w) { return w.scheme().zero_points; })) {
    result.zeros = zeros_of(experts);
  }
  SortedColumns sorted;
  if (std::ranges::any_of(experts, has_act_order)) {
    sorted = sort_columns(experts);
    const std::vector<int64_t> shape{std::ssize(experts), experts.front().columns()};
    result.input_order = Tensor::owning(DType::I32, shape, sorted.order);
    result.input_groups = Tensor::owning(DType::I32, shape, sorted.groups);
  }
  result.codes = codes_of(experts, sorted.order, executor);
  return result;
}

MarlinWeight to_marlin(const Weight& weight, DType dtype, Executor& executor) {
  MarlinWeight result = to_marlin(std::span(&weight, 1), dtype, executor);
  const auto drop_expert_axis = [](Tensor& tensor) { tensor.shape.erase(tensor.shape.begin()); };
  drop_expert_axis(result.codes);
  drop_expert_axis(result.scales);
  for (auto* tensor : {&result.zeros, &result.input_order, &result.input_groups}) {
    if (*tensor) drop_expert_axis(**tensor);
  }
  return result;
}

}  // namespace sprat::layouts
