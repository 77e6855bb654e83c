#include <exception>
#include <new>

#include "bindings.h"
#include "core/forks.h"
#include "sprat/error.h"

namespace sprat::python {
namespace {

void translate(const std::exception_ptr& thrown, void* error_class) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_SetObject(static_cast<PyObject*>(error_class), lenient_text(error.what()).ptr());
  } catch (const std::bad_alloc&) {
    const nb::object both = nb::module_::import_("sprat.errors").attr("HostMemoryError");
    PyErr_SetString(both.ptr(), "out of host memory");
  }
}

}  // namespace

NB_MODULE(_core, module) {
  // Compiled graphs and module globals may hold layers until the process ends.
  nb::set_leak_warnings(false);
  nb::object error_class = nb::module_::import_("sprat.errors").attr("Error");
  nb::register_exception_translator(translate, error_class.release().ptr());
  if (nb::cast<bool>(nb::module_::import_("sprat").attr("_forked_with_torch"))) note_fork();

  bind_tensor(module);
  bind_device(module);
  bind_weight(module);
  bind_checkpoint(module);
  bind_linear(module);
  bind_moe(module);
  bind_reference(module);
  bind_layouts(module);
  bind_kv_cache(module);
  bind_tools(module);
}

}  // namespace sprat::python
