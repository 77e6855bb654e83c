#include "sprat/reference.h"

#include <algorithm>

#include "bindings.h"
#include "core/text.h"

namespace sprat::python {
namespace {

void copy_result(const std::vector<double>& result, std::span<std::byte> output) {
  const std::span<const std::byte> bytes = std::as_bytes(std::span(result));
  if (bytes.size() != output.size()) {
    fail("reference: found room for {} bytes, needed {}", output.size(), bytes.size());
  }
  std::ranges::copy(bytes, output.begin());
}

void reference_linear(const Weight& weight, const nb::capsule& x, std::string_view activations,
                      const nb::capsule& out) {
  const ConstMatrixView input = const_matrix_of(x);
  const std::span<std::byte> output = host_bytes_of(out, DType::F64);
  const Unlocked unlocked;
  copy_result(reference::linear(weight, input, parse_activations(activations)), output);
}

void reference_moe(const std::vector<Expert>& experts, const Activation& activation,
                   bool weight_on_input, const nb::capsule& x, const nb::capsule& ids,
                   const nb::capsule& weights, std::string_view activations,
                   const nb::capsule& out) {
  const ConstMatrixView input = const_matrix_of(x);
  const Routing routing{const_matrix_of(ids), const_matrix_of(weights)};
  const MoeOptions options{Device::cpu(), parse_activations(activations), activation,
                           weight_on_input};
  const std::span<std::byte> output = host_bytes_of(out, DType::F64);
  const Unlocked unlocked;
  copy_result(reference::moe(experts, input, routing, options), output);
}

}  // namespace

void bind_reference(nb::module_& module) {
  module.def("reference_linear", reference_linear, "weight"_a, "x"_a, "activations"_a, "out"_a);
  module.def("reference_moe", reference_moe, "experts"_a, "activation"_a, "weight_on_input"_a,
             "x"_a, "ids"_a, "weights"_a, "activations"_a, "out"_a);
}

}  // namespace sprat::python
