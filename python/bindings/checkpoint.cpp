#include "sprat/checkpoint.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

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
      .def_prop_ro("expert_layers", &Checkpoint::expert_layers)
      .def(
          "experts",
          [](const Checkpoint& self, std::string_view prefix) {
            ExpertLayer layer = self.experts(prefix);
            return std::tuple(std::move(layer.experts), layer.activation, layer.weight_on_input);
          },
          "prefix"_a, WithoutGil())
      .def(
          "expert_contents",
          [](const Checkpoint& self, std::string_view prefix) {
            ExpertContents contents = self.expert_contents(prefix);
            return std::pair(std::move(contents.modules), std::move(contents.unquantized_tensors));
          },
          "prefix"_a)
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
