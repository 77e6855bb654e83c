#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/device/ptx.cuh"
#include "cuda/routes.h"

namespace sprat::cuda {

/// 1 if the routes have no weights.
SPRAT_DEVICE float route_weight(const Routes& routes, int token, int choice) {
  if (routes.weights == nullptr) return 1;
  const std::byte* row = routes.weights + token * routes.weight_stride_bytes;
  if (routes.weight_type == DType::F32) return reinterpret_cast<const float*>(row)[choice];
  if (routes.weight_type == DType::F16) return reinterpret_cast<const __half*>(row)[choice];
  return reinterpret_cast<const __nv_bfloat16*>(row)[choice];
}

}  // namespace sprat::cuda
