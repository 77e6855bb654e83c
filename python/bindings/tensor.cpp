#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <utility>

#include "bindings.h"
#include "core/arithmetic.h"
#include "core/text.h"

namespace sprat::python {
namespace {

using DlTensor = nb::dlpack::dltensor;

/// DLPack's numbers for the kinds of element.
enum class DlCode : uint8_t {
  Int = 0,
  UInt = 1,
  Float = 2,
  Bfloat = 4,
  Bool = 6,
  E4M3 = 10,
  E5M2 = 12,
  E8M0 = 14,
};

constexpr auto kDlCodes = std::to_array<std::pair<DType, DlCode>>({
    {DType::BF16, DlCode::Bfloat},
    {DType::F16, DlCode::Float},
    {DType::F32, DlCode::Float},
    {DType::U8, DlCode::UInt},
    {DType::F64, DlCode::Float},
    {DType::E4M3, DlCode::E4M3},
    {DType::E5M2, DlCode::E5M2},
    {DType::E8M0, DlCode::E8M0},
    {DType::I64, DlCode::Int},
    {DType::I32, DlCode::Int},
    {DType::I16, DlCode::Int},
    {DType::I8, DlCode::Int},
    {DType::U64, DlCode::UInt},
    {DType::U32, DlCode::UInt},
    {DType::U16, DlCode::UInt},
    {DType::Bool, DlCode::Bool},
});

const DlTensor& opened(const nb::capsule& tensor) {
  return *static_cast<const DlTensor*>(tensor.data("dltensor"));
}

DType element_type(const DlTensor& tensor) {
  for (const auto& [dtype, code] : kDlCodes) {
    if (static_cast<uint8_t>(code) == tensor.dtype.code &&
        size_of(dtype) * 8 == tensor.dtype.bits) {
      return dtype;
    }
  }
  fail("found a tensor of an unsupported {}-bit type", tensor.dtype.bits);
}

Device location(const DlTensor& tensor) {
  const int type = tensor.device.device_type;
  if (type == nb::device::cuda::value) return Device::cuda(tensor.device.device_id);
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return Device::cpu();
  fail("found a tensor that is neither on the CPU nor on a CUDA device");
}

}  // namespace

MatrixView matrix_of(const nb::capsule& tensor) {
  const DlTensor& dl = opened(tensor);
  const int last = dl.ndim - 1;
  MatrixView view{static_cast<std::byte*>(dl.data) + dl.byte_offset, element_type(dl), 1,
                  last < 0 ? 1 : dl.shape[last], location(dl)};
  // The stride of an axis of extent 1 means nothing, nor does any stride of an empty tensor.
  bool regular = dl.strides == nullptr || view.columns == 1 || dl.strides[last] == 1;
  for (int axis = last - 1; axis >= 0; --axis) {
    if (dl.strides != nullptr && dl.shape[axis] > 1) {
      if (view.rows == 1) view.row_stride = dl.strides[axis];
      regular = regular && dl.strides[axis] == view.rows * view.row_stride;
    }
    view.rows *= dl.shape[axis];
  }
  if (!regular && view.rows * view.columns != 0) {
    fail("found a tensor whose rows are not evenly spaced and dense");
  }
  return view;
}

ConstMatrixView const_matrix_of(const nb::capsule& tensor) {
  const MatrixView view = matrix_of(tensor);
  return {view.data, view.dtype, view.rows, view.columns, view.device, view.row_stride};
}

KvView kv_view_of(const nb::capsule& tensor) {
  const DlTensor& dl = opened(tensor);
  if (dl.ndim != 4 || (dl.strides != nullptr && dl.shape[3] > 1 && dl.strides[3] != 1)) {
    fail(
        "found a tensor of shape {}, needed [batch, heads, tokens, head size] with a dense last "
        "axis",
        to_string(std::span<const int64_t>(dl.shape, dl.ndim)));
  }
  KvView view{static_cast<std::byte*>(dl.data) + dl.byte_offset,
              element_type(dl),
              dl.shape[0],
              dl.shape[1],
              dl.shape[2],
              dl.shape[3],
              location(dl)};
  if (dl.strides != nullptr) {
    view.batch_stride = dl.strides[0];
    view.head_stride = dl.strides[1];
    view.token_stride = dl.strides[2];
  }
  return view;
}

std::span<std::byte> bytes_of(const nb::capsule& tensor) {
  const MatrixView view = matrix_of(tensor);
  if (view.rows > 1 && view.columns > 0 && view.row_stride != view.columns) {
    fail("found a strided tensor, needed a contiguous one");
  }
  return {static_cast<std::byte*>(view.data),
          static_cast<size_t>(view.rows * view.columns * size_of(view.dtype))};
}

std::span<std::byte> host_bytes_of(const nb::capsule& tensor, DType dtype) {
  const DlTensor& dl = opened(tensor);
  if (location(dl).is_cuda() || element_type(dl) != dtype) {
    fail("found a tensor of {} on {}, needed {} on cpu", to_string(element_type(dl)),
         to_string(location(dl)), to_string(dtype));
  }
  return bytes_of(tensor);
}

DType parse_dtype(std::string_view name) {
  for (const auto& [dtype, code] : kDlCodes) {
    if (to_string(dtype) == name) return dtype;
  }
  fail("found the unsupported type {}", name);
}

std::shared_ptr<void> owned_by(void* pointer, nb::object owner) {
  return {pointer, [held = owner.release()](void* /*pointer*/) {
            const nb::gil_scoped_acquire gil;
            held.dec_ref();
          }};
}

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def(
          "__init__",
          [](Tensor* self, const nb::capsule& tensor, std::string name) {
            const DlTensor& dl = opened(tensor);
            const DType dtype = element_type(dl);
            std::byte* data = host_bytes_of(tensor, dtype).data();
            new (self) Tensor{std::move(name),
                              dtype,
                              {dl.shape, dl.shape + dl.ndim},
                              data,
                              owned_by(data, tensor)};
          },
          "tensor"_a, "name"_a)
      .def_prop_ro("dtype", [](const Tensor& self) { return to_string(self.dtype); })
      .def_ro("shape", &Tensor::shape)
      .def(
          "copy_to",
          [](const Tensor& self, const nb::capsule& out) {
            const std::span<std::byte> bytes = host_bytes_of(out, self.dtype);
            if (std::ssize(bytes) != self.nbytes()) {
              fail("{}: found room for {} bytes, needed {}", self.name, bytes.size(),
                   self.nbytes());
            }
            const Unlocked unlocked;
            // Most of the time goes to page faults, which threads take side by side.
            constexpr int64_t kTaskBytes = 8 << 20;
            openmp_executor().run(ceil_div(self.nbytes(), kTaskBytes), [&](int64_t task) {
              const int64_t first = task * kTaskBytes;
              std::copy_n(self.data + first, std::min(kTaskBytes, self.nbytes() - first),
                          bytes.data() + first);
            });
          },
          "out"_a);
}

}  // namespace sprat::python
