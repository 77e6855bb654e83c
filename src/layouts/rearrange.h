#pragma once

// What the layouts share: checks of a tensor's last axes, and moves along them.

#include <functional>
#include <string_view>

#include "sprat/tensor.h"

namespace sprat::layouts {

/// The tensor's name, or its role if it has none.
std::string_view label(const Tensor& tensor, std::string_view role);

/// Throws unless the tensor has elements, and last axes that are multiples of these.
void check_last_axes(const Tensor& tensor, std::string_view role,
                     std::initializer_list<int64_t> multiples);

/// The extent of an axis, where -1 is the last.
inline int64_t extent(const Tensor& tensor, int axis) { return tensor.shape.end()[axis]; }

/// The tensor's shape with other last axes.
std::vector<int64_t> with_last_axes(const Tensor& tensor, std::initializer_list<int64_t> extents);

/// `out[..., i, ...] = tensor[..., source(i), ...]` along an axis, where -1 is the last.
Tensor permuted(const Tensor& tensor, int axis, const std::function<int64_t(int64_t)>& source);

}  // namespace sprat::layouts
