#include "sprat/linear.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <optional>
#include <tuple>

#include "bindings.h"
#include "layer.h"

namespace sprat::python {
namespace {

void construct(Linear* self, const std::vector<Weight>& parts,
               const std::optional<nb::capsule>& bias, int device, std::string_view activations,
               const nb::callable& empty, uintptr_t stream) {
  LinearOptions options{device_of(device), parse_activations(activations)};
  if (bias) options.bias = floats_of(*bias);
  const PackContext context = pack_context(empty, stream);
  const Unlocked unlocked;
  new (self) Linear(parts, options, context);
}

/// Runs the layer and returns 0, or returns the size of the workspace that it needs instead.
size_t try_forward(const Linear& self, const nb::capsule& x, const nb::capsule& y, uintptr_t stream,
                   uintptr_t workspace, size_t workspace_bytes) {
  const ConstMatrixView input = const_matrix_of(x);
  const MatrixView output = matrix_of(y);
  return run_if_room(self.device(), self.workspace_bytes(input),
                     run_context(stream, workspace, workspace_bytes),
                     [&](const RunContext& context) { self.forward(input, output, context); });
}

auto launches(const Linear& self, int64_t tokens, std::string_view dtype) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view, std::string>> rows;
  for (const auto& [outputs, activations, kernel] : self.launches(tokens, parse_dtype(dtype))) {
    rows.emplace_back(outputs.begin, outputs.end, to_string(activations), kernel);
  }
  return rows;
}

}  // namespace

void bind_linear(nb::module_& module) {
  module.def("check_activations", [](std::string_view name) { parse_activations(name); }, "name"_a);

  nb::class_<Linear>(module, "Linear")
      .def("__init__", construct, "parts"_a, "bias"_a.none(), "device"_a, "activations"_a,
           "empty"_a, "stream"_a)
      .def_prop_ro("in_features", &Linear::in_features)
      .def_prop_ro("out_features", &Linear::out_features)
      .def_prop_ro("nbytes", &Linear::nbytes)
      .def("launches", launches, "tokens"_a, "dtype"_a)
      // No argument names: nanobind then dispatches it by its fastest route.
      .def("try_forward", try_forward);
}

}  // namespace sprat::python
