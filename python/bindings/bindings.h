#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "sprat/kv_cache.h"
#include "sprat/tensor.h"

/// The extension `sprat._core`. Torch tensors arrive as DLPack capsules, which are read and never
/// consumed, so the extension does not depend on torch's ABI.
namespace sprat::python {

namespace nb = nanobind;
using nb::literals::operator""_a;

/// OpenMP's thread count is each thread's own, and torch passes its setting on only when a thread
/// first asks for it. This asks, once in each thread, if torch is loaded. It needs the GIL.
void adopt_torch_threads();

/// Lets other Python threads run during work that touches no Python object. Such work may be
/// parallel, so it first adopts torch's thread count.
class Unlocked {
 public:
  Unlocked() {
    adopt_torch_threads();
    released_.emplace();
  }

 private:
  std::optional<nb::gil_scoped_release> released_;
};
using WithoutGil = nb::call_guard<Unlocked>;

/// A tensor [..., columns] as a matrix. Throws unless its rows are evenly spaced and dense.
MatrixView matrix_of(const nb::capsule& tensor);
ConstMatrixView const_matrix_of(const nb::capsule& tensor);

/// A tensor [batch, heads, tokens, head size]. Throws unless its last axis is dense.
KvView kv_view_of(const nb::capsule& tensor);

/// The memory of a contiguous tensor, on any device.
std::span<std::byte> bytes_of(const nb::capsule& tensor);

/// The elements of a contiguous host tensor. Throws unless it is of `dtype`.
std::span<std::byte> host_bytes_of(const nb::capsule& tensor, DType dtype);

inline std::span<float> floats_of(const nb::capsule& tensor) {
  const std::span<std::byte> bytes = host_bytes_of(tensor, DType::F32);
  return {reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)};
}

/// The type that torch gives this name, such as "bfloat16".
DType parse_dtype(std::string_view name);

/// The CPU for -1, otherwise that GPU, as `torch.Tensor.get_device` numbers them.
constexpr Device device_of(int index) { return index < 0 ? Device::cpu() : Device::cuda(index); }

/// A message may quote a damaged file or a path, so it need not be UTF-8.
inline nb::object lenient_text(const std::string& message) {
  return nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
}

/// A pointer that keeps `owner` alive. Any thread may drop it.
std::shared_ptr<void> owned_by(void* pointer, nb::object owner);

void bind_tensor(nb::module_& module);
void bind_device(nb::module_& module);
void bind_weight(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_moe(nb::module_& module);
void bind_reference(nb::module_& module);
void bind_layouts(nb::module_& module);
void bind_kv_cache(nb::module_& module);
void bind_tools(nb::module_& module);

}  // namespace sprat::python
