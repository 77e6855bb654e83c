#include "sprat/checkpoint.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "bindings.h"

namespace sprat::python {

void bind_checkpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<const std::filesystem::path&>(), "folder"_a, WithoutGil())
      .def_static("dialect_of", &Checkpoint::dialect_of, "folder"_a)
      .def_prop_ro("dialect", &Checkpoint::dialect)
      .def_prop_ro("config", &Checkpoint::config)
      .def_prop_ro("modules", &Checkpoint::modules)
      .def_prop_ro("unquantized_tensors", &Checkpoint::unquantized_tensors)
      .def("weight", &Checkpoint::weight, "module"_a, WithoutGil())
      .def("bias", &Checkpoint::bias, "module"_a)
      .def(
          "kv_scales",
          [](const Checkpoint& self, std::string_view attention) {
            const std::optional<KvScales> scales = self.kv_scales(attention);
            return scales ? std::optional(std::pair(scales->key, scales->value)) : std::nullopt;
          },
          "attention"_a)
      .def("tensor", &Checkpoint::tensor, "name"_a)
      .def("release_pages", &Checkpoint::release_pages, WithoutGil());
}

}  // namespace sprat::python
