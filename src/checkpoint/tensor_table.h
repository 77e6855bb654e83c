#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "sprat/tensor.h"

namespace sprat::checkpoint {

/// Kimi-K3 has about 500,000 tensors, with names of about 100 bytes.
inline constexpr size_t kMaxTensors = 2'000'000;
inline constexpr size_t kMaxNameBytes = 512;
inline constexpr size_t kMaxAxes = 16;
/// Of one module, or one projection of stacked experts.
inline constexpr size_t kMaxModuleTensors = 256;

/// Throws if `count` is over `kMaxTensors`.
void check_tensor_count(std::string_view place, size_t count);

/// Whether the extents are not negative, and small enough that no size made from them overflows.
bool is_valid_shape(std::span<const int64_t> shape);

/// Whether the type holds weights that need no scale.
constexpr bool is_wide_float(DType dtype) {
  return is_activation_type(dtype) || dtype == DType::F64;
}

/// "a.b" of "a.b.c".
std::string_view parent_of(std::string_view name);
/// "c" of "a.b.c".
std::string_view leaf_of(std::string_view name);

/// Orders numbers by value, so that "layers.2" precedes "layers.10".
bool natural_less(std::string_view a, std::string_view b);

/// A checkpoint's tensors, sorted by name so that those of a module are adjacent.
class TensorTable {
 public:
  /// Throws for a duplicate or overlong name, or an impossible shape.
  explicit TensorTable(std::vector<Tensor> tensors);

  std::span<const Tensor> all() const { return tensors_; }
  std::span<const Tensor> starting_with(std::string_view prefix) const;
  /// The same, for a prefix that only one module's tensors have. Throws if they are too many.
  std::span<const Tensor> of_module(std::string_view prefix) const;
  /// Null if there is none.
  const Tensor* find(std::string_view name) const;
  const Tensor* find(std::string_view module, std::string_view suffix) const;
  /// The position of one of this table's tensors.
  size_t index_of(const Tensor& tensor) const { return &tensor - tensors_.data(); }

 private:
  std::vector<Tensor> tensors_;
};

}  // namespace sprat::checkpoint
