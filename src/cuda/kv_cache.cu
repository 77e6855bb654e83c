#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <type_traits>

#include "core/arithmetic.h"
#include "cuda/backend.h"
#include "cuda/gpu.h"
#include "cuda/kernel_set.h"
#include "cuda/runtime.h"

namespace sprat::cuda {
namespace {

/// Its conversion from float rounds to nearest even, saturates at 448 and keeps NaN.
using Fp8 = __nv_fp8_e4m3;

constexpr int kThreads = 256;
/// Elements that a thread moves at once where the views are aligned for it.
constexpr int kWide = 8;
/// The limit of a grid's y and z. The kernel loops over what the grid does not cover.
constexpr int64_t kLargestGridSide = 65535;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Elements {
  T at[kCount];
};

template <class Result, class View>
__device__ Result* elements_at(const View& view, int64_t batch, int64_t head, int64_t token,
                               int64_t column) {
  using Element = std::remove_reference_t<decltype(static_cast<Result*>(nullptr)->at[0])>;
  const int64_t first =
      batch * view.batch_stride + head * view.head_stride + token * view.token_stride + column;
  return reinterpret_cast<Result*>(static_cast<Element*>(view.data) + first);
}

/// The grid's x covers one head's elements, y the heads and z the batch.
template <class From, class To, int kCount>
__global__ void __launch_bounds__(kThreads)
    convert_kv(ConstKvView input, KvScaleView scales, KvView output) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kCount;
  const int64_t token = first / input.head_size;
  const int64_t column = first - token * input.head_size;
  if (token >= input.tokens) return;
  for (int64_t batch = blockIdx.z; batch < input.batch; batch += gridDim.z) {
    for (int64_t head = blockIdx.y; head < input.heads; head += gridDim.y) {
      const float scale = scales.data[scales.count == 1 ? 0 : head];
      const auto from =
          *elements_at<const Elements<From, kCount>>(input, batch, head, token, column);
      Elements<To, kCount> to;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto value = static_cast<float>(from.at[i]);
        to.at[i] = To(std::is_same_v<To, Fp8> ? __fdiv_rn(value, scale) : __fmul_rn(value, scale));
      }
      *elements_at<Elements<To, kCount>>(output, batch, head, token, column) = to;
    }
  }
}

template <class Element, class View>
bool allows_wide_access(const View& view) {
  return reinterpret_cast<uintptr_t>(view.data) % alignof(Elements<Element, kWide>) == 0 &&
         (view.head_size | view.token_stride | view.head_stride | view.batch_stride) % kWide == 0;
}

template <class From, class To>
void launch(const ConstKvView& input, const KvScaleView& scales, const KvView& output,
            Stream stream) {
  const DeviceGuard guard(input.device.index);
  const bool wide = allows_wide_access<From>(input) && allows_wide_access<To>(output);
  const dim3 grid(ceil_div(input.tokens * input.head_size, kThreads * (wide ? kWide : 1)),
                  std::min(input.heads, kLargestGridSide), std::min(input.batch, kLargestGridSide));
  const auto kernel = wide ? convert_kv<From, To, kWide> : convert_kv<From, To, 1>;
  kernel<<<grid, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(input, scales, output);
  const cudaError_t status = cudaGetLastError();
  if (status != cudaSuccess) Gpu::open(input.device.index);  // Names a GPU that is too old.
  check(status, "convert the FP8 cache");
}

/// Calls `visit` with a value of the states' type.
template <class Visitor>
void with_state_type(DType dtype, Visitor visit) {
  if (dtype == DType::BF16) return visit(__nv_bfloat16{});
  if (dtype == DType::F16) return visit(__half{});
  visit(float{});
}

}  // namespace

void load_kv_kernels() {
  for (const DType dtype : {DType::F32, DType::F16, DType::BF16}) {
    with_state_type(dtype, [](auto state) {
      using State = decltype(state);
      for (const auto kernel : {convert_kv<State, Fp8, 1>, convert_kv<State, Fp8, kWide>,
                                convert_kv<Fp8, State, 1>, convert_kv<Fp8, State, kWide>}) {
        const LoadedKernel loaded(reinterpret_cast<const void*>(kernel), 0);
      }
    });
  }
}

void store_kv(const ConstKvView& states, const KvScaleView& scales, const KvView& cache,
              const RunContext& context) {
  with_state_type(states.dtype, [&](auto state) {
    launch<decltype(state), Fp8>(states, scales, cache, context.stream);
  });
}

void load_kv(const ConstKvView& cache, const KvScaleView& scales, const KvView& states,
             const RunContext& context) {
  with_state_type(states.dtype, [&](auto state) {
    launch<Fp8, decltype(state)>(cache, scales, states, context.stream);
  });
}

}  // namespace sprat::cuda
