#include "sprat/checkpoint.h"

#include <nanobind/stl/filesystem.h>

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
      .def("tensor", &Checkpoint::tensor, "name"_a)
      .def("release_pages", &Checkpoint::release_pages, WithoutGil());
}

}  // namespace sprat::python
