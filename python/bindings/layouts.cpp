#include "sprat/layouts.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <tuple>

#include "bindings.h"

namespace sprat::python {
namespace {

template <class Weights>
auto to_marlin(const Weights& weights, std::string_view dtype) {
  const auto [codes, scales, zeros, input_order, input_groups] =
      layouts::to_marlin(weights, parse_dtype(dtype));
  return std::tuple(codes, scales, zeros, input_order, input_groups);
}

}  // namespace

void bind_layouts(nb::module_& module) {
  module.def("to_marlin", to_marlin<Weight>, "weight"_a, "dtype"_a, WithoutGil());
  module.def("experts_to_marlin", to_marlin<std::vector<Weight>>, "experts"_a, "dtype"_a,
             WithoutGil());
  module.def(
      "marlin_repack",
      [](const Tensor& codes, int bits) { return layouts::marlin_repack(codes, bits); }, "codes"_a,
      "bits"_a, WithoutGil());
  module.def("marlin_permute_scales", layouts::marlin_permute_scales, "scales"_a, WithoutGil());
  module.def("marlin_permute_bias", layouts::marlin_permute_bias, "bias"_a, WithoutGil());
  module.def("marlin_zero_points", layouts::marlin_zero_points, "zeros"_a, "bits"_a, WithoutGil());
  module.def(
      "marlin_fold_exponent_bias",
      [](const Tensor& scales, std::string_view dtype) {
        return layouts::marlin_fold_exponent_bias(scales, parse_dtype(dtype));
      },
      "scales"_a, "dtype"_a, WithoutGil());
  module.def("swizzle_block_scales", layouts::swizzle_block_scales, "scales"_a, WithoutGil());
  module.def("reorder_gated_rows", layouts::reorder_gated_rows, "matrix"_a, WithoutGil());
  module.def("shuffle_rows", layouts::shuffle_rows, "matrix"_a, "epilogue_tile"_a, WithoutGil());
  module.def("shuffle_block_scales", layouts::shuffle_block_scales, "scales"_a, "epilogue_tile"_a,
             WithoutGil());
  module.def(
      "nvfp4_factors",
      [](const Tensor& weight_scales, const Tensor& input_scales, bool share_input_scale) {
        const auto [alphas, inverses] =
            layouts::nvfp4_factors(weight_scales, input_scales, share_input_scale);
        return std::tuple(alphas, inverses);
      },
      "weight_scales"_a, "input_scales"_a, "share_input_scale"_a);
}

}  // namespace sprat::python
