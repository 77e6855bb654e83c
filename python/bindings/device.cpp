#include "sprat/device.h"

#include "bindings.h"
#include "sprat/limits.h"
#include "sprat/thread_pool.h"

namespace sprat::python {

void adopt_torch_threads() {
  thread_local bool adopted = false;
  if (adopted) return;
  const nb::object torch = nb::module_::import_("sys").attr("modules").attr("get")("torch");
  const nb::object ask = nb::getattr(torch, "get_num_threads", nb::none());
  if (ask.is_none()) return;
  ask();
  adopted = true;
}

void bind_device(nb::module_& module) {
  module.def("built_with_cuda", built_with_cuda);
  module.def("available_threads", available_threads);
  module.def("cuda_device_count", cuda_device_count);
  module.def("kernel_path", [](int device) { return kernel_path(device_of(device)); }, "device"_a);

  module.def(
      "cpu_read_bandwidth",
      [](const nb::capsule& memory) {
        const std::span<std::byte> bytes = host_bytes_of(memory, DType::U8);
        const Unlocked unlocked;
        return limits::cpu_read_bandwidth(bytes);
      },
      "memory"_a);
  module.def("cpu_int8_peak", [] { return limits::cpu_int8_peak(); }, WithoutGil());
  module.def("cpu_float_peak", [] { return limits::cpu_float_peak(); }, WithoutGil());
}

}  // namespace sprat::python
