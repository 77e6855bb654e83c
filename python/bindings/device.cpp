#include "sprat/device.h"

#include "bindings.h"

namespace sprat::python {

void bind_device(nb::module_& module) {
  module.def("built_with_cuda", built_with_cuda);
  module.def("cuda_device_count", cuda_device_count);
  module.def("kernel_path", [](int device) { return kernel_path(device_of(device)); }, "device"_a);
}

}  // namespace sprat::python
