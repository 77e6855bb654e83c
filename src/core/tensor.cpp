#include "sprat/tensor.h"

#include <functional>
#include <numeric>

#include "core/convert.h"
#include "core/text.h"

namespace sprat {

int64_t Tensor::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
}

std::vector<float> Tensor::to_floats() const {
  if (!is_convertible(dtype)) {
    fail("{}: found {}, needed a floating-point type", name, to_string(dtype));
  }
  std::vector<float> values(elements());
  sprat::to_floats(data, dtype, elements(), values.data());
  return values;
}

std::string to_string(std::span<const int64_t> shape) {
  std::string extents;
  for (const int64_t extent : shape) extents += text("{}{}", extents.empty() ? "" : ", ", extent);
  return "[" + extents + "]";
}

}  // namespace sprat
