#include <cstring>
#include <exception>

#include "bindings.h"
#include "sprat/error.h"

namespace sprat::python {
namespace {

void translate(const std::exception_ptr& thrown, void* error_class) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A message may quote a damaged file, so it need not be UTF-8.
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
        error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "backslashreplace"));
    PyErr_SetObject(static_cast<PyObject*>(error_class), message.ptr());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  // Compiled graphs and module globals may hold layers until the process ends.
  nb::set_leak_warnings(false);
  nb::object error_class = nb::module_::import_("sprat.errors").attr("Error");
  nb::register_exception_translator(translate, error_class.release().ptr());

  bind_tensor(module);
  bind_device(module);
  bind_weight(module);
  bind_checkpoint(module);
  bind_linear(module);
  bind_moe(module);
  bind_reference(module);
  bind_layouts(module);
  bind_kv_cache(module);
}

}  // namespace sprat::python
