#include "sprat/kv_cache.h"

#include <bit>

#include "bindings.h"
#include "core/text.h"

namespace sprat::python {
namespace {

KvScaleView scales_of(const nb::capsule& tensor) {
  const MatrixView view = matrix_of(tensor);
  if (view.dtype != DType::F32) {
    fail("FP8 cache: the scales are {}, needed float32", to_string(view.dtype));
  }
  const std::span<std::byte> bytes = bytes_of(tensor);
  return {reinterpret_cast<const float*>(bytes.data()), view.rows * view.columns, view.device};
}

template <auto kTransfer>
void transfer(const nb::capsule& input, const nb::capsule& scales, const nb::capsule& output,
              uintptr_t stream) {
  const KvView from = kv_view_of(input);
  const KvView to = kv_view_of(output);
  const KvScaleView factors = scales_of(scales);
  const Unlocked unlocked;
  kTransfer({from.data, from.dtype, from.batch, from.heads, from.tokens, from.head_size,
             from.device, from.token_stride, from.head_stride, from.batch_stride},
            factors, to, {.stream = std::bit_cast<Stream>(stream)});
}

}  // namespace

void bind_kv_cache(nb::module_& module) {
  module.def("store_kv", transfer<store_kv>);
  module.def("load_kv", transfer<load_kv>);
}

}  // namespace sprat::python
