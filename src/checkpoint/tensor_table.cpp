#include "checkpoint/tensor_table.h"

#include <algorithm>
#include <utility>

#include "core/text.h"

namespace sprat::checkpoint {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 48;

std::string_view name_of(const Tensor& tensor) { return tensor.name; }

bool is_digit(char character) { return character >= '0' && character <= '9'; }

}  // namespace

bool is_valid_shape(std::span<const int64_t> shape) {
  int64_t product = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 || extent > kMaxElements / product) return false;
    product *= std::max<int64_t>(extent, 1);
  }
  return true;
}

std::string_view parent_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string_view leaf_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

bool natural_less(std::string_view a, std::string_view b) {
  const auto [in_a, in_b] = std::ranges::mismatch(a, b);
  const auto digits_a = std::find_if_not(in_a, a.end(), is_digit) - in_a;
  const auto digits_b = std::find_if_not(in_b, b.end(), is_digit) - in_b;
  const bool inside_number = in_a != a.begin() && is_digit(in_a[-1]);
  const bool both_numbers = inside_number || (digits_a > 0 && digits_b > 0);
  return both_numbers && digits_a != digits_b ? digits_a < digits_b : a < b;
}

TensorTable::TensorTable(std::vector<Tensor> tensors) : tensors_(std::move(tensors)) {
  std::ranges::sort(tensors_, {}, name_of);
  if (const auto twice = std::ranges::adjacent_find(tensors_, {}, name_of);
      twice != tensors_.end()) {
    fail("{}: found two tensors of this name", twice->name);
  }
  for (const Tensor& tensor : tensors_) {
    if (!is_valid_shape(tensor.shape)) {
      fail("{}: {} is not a possible shape", tensor.name, to_string(tensor.shape));
    }
    if (tensor.data == nullptr && tensor.elements() > 0) {
      fail("{}: the tensor has no data", tensor.name);
    }
  }
}

std::span<const Tensor> TensorTable::starting_with(std::string_view prefix) const {
  return std::ranges::equal_range(tensors_, prefix, {}, [&](const Tensor& tensor) {
    return name_of(tensor).substr(0, prefix.size());
  });
}

const Tensor* TensorTable::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(tensors_, name, {}, name_of);
  return found != tensors_.end() && found->name == name ? &*found : nullptr;
}

const Tensor* TensorTable::find(std::string_view module, std::string_view suffix) const {
  return find(text("{}.{}", module, suffix));
}

}  // namespace sprat::checkpoint
