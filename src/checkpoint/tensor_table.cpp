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

void check_tensor_count(std::string_view place, size_t count) {
  if (count > kMaxTensors) fail("{}: found more tensors than the limit of {}", place, kMaxTensors);
}

bool is_valid_shape(std::span<const int64_t> shape) {
  if (shape.size() > kMaxAxes) return false;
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
  check_tensor_count("the checkpoint", tensors_.size());
  std::ranges::sort(tensors_, {}, name_of);
  if (const auto twice = std::ranges::adjacent_find(tensors_, {}, name_of);
      twice != tensors_.end()) {
    fail("{}: found two tensors of this name", twice->name);
  }
  for (const Tensor& tensor : tensors_) {
    if (!is_valid_shape(tensor.shape)) {
      fail("{}: {} is not a possible shape", tensor.name, to_string(tensor.shape));
    }
    if (tensor.name.size() > kMaxNameBytes) {
      fail("{:.100}: found a name of {} bytes, over the limit of {}", tensor.name,
           tensor.name.size(), kMaxNameBytes);
    }
  }
}

std::span<const Tensor> TensorTable::starting_with(std::string_view prefix) const {
  const auto first = std::ranges::lower_bound(tensors_, prefix, {}, name_of);
  return {first, std::partition_point(first, tensors_.end(), [&](const Tensor& tensor) {
            return tensor.name.starts_with(prefix);
          })};
}

std::span<const Tensor> TensorTable::of_module(std::string_view prefix) const {
  const std::span<const Tensor> found = starting_with(prefix);
  if (found.size() > kMaxModuleTensors) {
    fail("{}*: found {} tensors in one module, over the limit of {}", prefix, found.size(),
         kMaxModuleTensors);
  }
  return found;
}

const Tensor* TensorTable::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(tensors_, name, {}, name_of);
  return found != tensors_.end() && found->name == name ? &*found : nullptr;
}

const Tensor* TensorTable::find(std::string_view module, std::string_view suffix) const {
  return find(text("{}.{}", module, suffix));
}

}  // namespace sprat::checkpoint
