#include "sprat/weight.h"

#include <nanobind/stl/pair.h>

#include <utility>

#include "bindings.h"
#include "quantize/rows.h"
#include "sprat/quantize.h"

namespace sprat::python {
namespace {

using Bounds = std::pair<int64_t, int64_t>;

/// Rounds an unquantized weight, which may be a strided part of a stack of experts.
Weight quantize_plain(const Weight& weight, std::string_view scheme) {
  return quantize(plain_rows(weight, {0, weight.rows()}), scheme);
}

}  // namespace

void bind_weight(nb::module_& module) {
  nb::class_<Weight>(module, "Weight")
      .def_static("plain", &Weight::plain, "matrix"_a)
      .def_prop_ro("name", &Weight::name)
      .def_prop_ro("rows", &Weight::rows)
      .def_prop_ro("columns", &Weight::columns)
      .def_prop_ro("nbytes", &Weight::nbytes)
      .def_prop_ro("scheme", [](const Weight& self) { return to_string(self.scheme()); })
      .def_prop_ro("code", [](const Weight& self) { return to_string(self.scheme().code); })
      .def_prop_ro("declared_activations",
                   [](const Weight& self) { return to_string(self.scheme().input); })
      .def_prop_ro("input_scales",
                   [](const Weight& self) {
                     const std::span<const float> scales = self.input_scales();
                     return std::vector<float>(scales.begin(), scales.end());
                   })
      .def(
          "slice",
          [](const Weight& self, Bounds rows, Bounds columns) {
            return self.slice({rows.first, rows.second}, {columns.first, columns.second});
          },
          "rows"_a, "columns"_a)
      .def(
          "dequantize",
          [](const Weight& self, const nb::capsule& out) {
            const std::span<float> values = floats_of(out);
            const Unlocked unlocked;
            self.dequantize(values);
          },
          "out"_a);

  module.def(
      "code_of", [](std::string_view scheme) { return to_string(parse_scheme(scheme).code); },
      "scheme"_a);
  module.def(
      "quantize",
      [](const Tensor& matrix, std::string_view scheme) { return quantize(matrix, scheme); },
      "matrix"_a, "scheme"_a, WithoutGil());
  module.def("quantize_plain", quantize_plain, "weight"_a, "scheme"_a, WithoutGil());
}

}  // namespace sprat::python
