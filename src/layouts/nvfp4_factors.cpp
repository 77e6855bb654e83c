#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "layouts/rearrange.h"
#include "sprat/layouts.h"

namespace sprat::layouts {
namespace {

std::vector<float> global_scales(const Tensor& tensor, std::string_view role) {
  check_last_axes(tensor, role, {});
  Tensor named = tensor;
  named.name = label(tensor, role);
  std::vector<float> scales = named.to_floats();
  for (size_t i = 0; i < scales.size(); ++i) {
    if (!std::isnormal(scales[i]) || scales[i] < 0) {
      fail("{}: value {} is {}, needed a finite value above 0", named.name, i, scales[i]);
    }
  }
  return scales;
}

}  // namespace

Nvfp4Factors nvfp4_factors(const Tensor& weight_scales, const Tensor& input_scales,
                           bool share_input_scale) {
  const std::vector<int64_t>& shape = weight_scales.shape;
  if (shape.size() > 2 || input_scales.shape != shape) {
    fail(
        "found weight scales of shape {} and input scales of shape {}, needed one shape: [], "
        "[experts] or [experts, fused parts]",
        to_string(shape), to_string(input_scales.shape));
  }
  std::vector<float> alphas = global_scales(weight_scales, "weight scales");
  const std::vector<float> inputs = global_scales(input_scales, "input scales");
  std::vector<int64_t> inverse_shape;
  if (!share_input_scale && !shape.empty()) inverse_shape = {shape.front()};
  std::vector<float> inverses(inverse_shape.empty() ? 1 : shape.front());
  const size_t sharing = inputs.size() / inverses.size();
  for (size_t i = 0; i < inverses.size(); ++i) {
    const float largest = std::ranges::max(std::span(inputs).subspan(i * sharing, sharing));
    for (float& alpha : std::span(alphas).subspan(i * sharing, sharing)) alpha *= largest;
    inverses[i] = 1 / largest;
  }
  return {Tensor::owning(DType::F32, shape, std::move(alphas)),
          Tensor::owning(DType::F32, std::move(inverse_shape), std::move(inverses))};
}

}  // namespace sprat::layouts
