#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/token_router.h"
#include "cuda/backend.h"
#include "cuda/device/ptx.cuh"
#include "cuda/gpu.h"
#include "cuda/kernel_set.h"
#include "cuda/runtime.h"

namespace sprat::cuda {
namespace {

struct Warp {
  static constexpr int kLanes = 32;
  static constexpr unsigned kEveryLane = 0xFFFFFFFF;

  SPRAT_DEVICE static int lane() { return static_cast<int>(threadIdx.x); }
  SPRAT_DEVICE static Rank highest(Rank rank) { return __reduce_max_sync(kEveryLane, rank); }
  SPRAT_DEVICE static int lowest(int index) { return __reduce_min_sync(kEveryLane, index); }
  SPRAT_DEVICE static float sum(float value) {
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(kEveryLane, value, distance);
    }
    return value;
  }
  SPRAT_DEVICE static void sync() { __syncwarp(); }
};

/// The size of one warp's `RouterScratch`, whose elements all take a word.
SPRAT_INLINE constexpr int scratch_words(int experts, int groups, int top_k) {
  return 2 * experts + groups + top_k;
}

constexpr int kMostWarps = 4;
constexpr int kMostScratchWords = scratch_words(kMostExperts, kMostExperts, kMostRoutes);
constexpr int kWordBytes = sizeof(uint32_t);

/// A lane asks for several logits before it uses any, so that it waits for memory once.
template <class Logit>
SPRAT_DEVICE void load_logits(const ConstMatrixView& logits, int64_t token, float* out) {
  constexpr int kAtOnce = 8;
  const Logit* row = static_cast<const Logit*>(logits.data) + token * logits.row_stride;
  const auto experts = static_cast<int>(logits.columns);
  for (int first = Warp::lane(); first < experts; first += kAtOnce * Warp::kLanes) {
    Logit loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) loaded[i] = row[min(first + i * Warp::kLanes, experts - 1)];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int id = first + i * Warp::kLanes;
      if (id < experts) out[id] = static_cast<float>(loaded[i]);
    }
  }
}

/// A block's x is the lane and its y the warp, which routes one token.
__global__ void __launch_bounds__(kMostWarps* Warp::kLanes)
    route_tokens(ConstMatrixView logits, RouterOptions options, MatrixView ids,
                 MatrixView weights) {
  extern __shared__ uint32_t router_words[];
  const auto experts = static_cast<int>(logits.columns);
  const auto top_k = static_cast<int>(ids.columns);
  uint32_t* words = router_words + threadIdx.y * scratch_words(experts, options.groups, top_k);
  Rank* group_ranks = words + 2 * experts;
  const RouterScratch scratch{reinterpret_cast<float*>(words), words + experts, group_ranks,
                              reinterpret_cast<int32_t*>(group_ranks + options.groups)};
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;

  wait_for_previous_kernel();
  release_next_kernel();
  if (token >= logits.rows) return;
  switch (logits.dtype) {
    case DType::BF16: load_logits<__nv_bfloat16>(logits, token, scratch.logits); break;
    case DType::F16: load_logits<__half>(logits, token, scratch.logits); break;
    default: load_logits<float>(logits, token, scratch.logits);
  }
  TokenRouter<Warp>(options, experts, top_k, scratch)
      .route(static_cast<int32_t*>(ids.data) + token * ids.row_stride,
             static_cast<float*>(weights.data) + token * weights.row_stride);
}

}  // namespace

const LoadedKernel& router_kernel(int device) {
  static std::mutex mutex;
  static std::map<int, LoadedKernel> kernels;
  const std::scoped_lock lock(mutex);
  if (const auto found = kernels.find(device); found != kernels.end()) return found->second;
  const DeviceGuard guard(Gpu::open(device).index);
  return kernels
      .try_emplace(device, reinterpret_cast<const void*>(route_tokens),
                   kMostScratchWords * kWordBytes)
      .first->second;
}

void route(const ConstMatrixView& logits, const RouterOptions& options, const MatrixView& ids,
           const MatrixView& weights, const RunContext& context) {
  const LoadedKernel& kernel = router_kernel(logits.device.index);
  const int words = scratch_words(static_cast<int>(logits.columns), options.groups,
                                  static_cast<int>(ids.columns));
  const auto tokens = static_cast<int>(logits.rows);
  const int warps = std::min({kMostWarps, kMostScratchWords / words, tokens});
  const DeviceGuard guard(logits.device.index);
  kernel.launch({.grid = dim3(ceil_div(tokens, warps)),
                 .block = dim3(Warp::kLanes, warps),
                 .shared_bytes = warps * words * kWordBytes},
                context.stream, logits, options, ids, weights);
}

}  // namespace sprat::cuda
