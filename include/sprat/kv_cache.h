#pragma once

#include <cstdint>

#include "sprat/context.h"
#include "sprat/device.h"
#include "sprat/dtype.h"

namespace sprat {

/// Borrowed keys or values, [batch, heads, tokens, head_size], on any device. The elements of one
/// head and token are adjacent, and strides count elements.
template <class Pointer>
struct BasicKvView {
  Pointer data = nullptr;
  DType dtype = DType::BF16;
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t tokens = 0;
  int64_t head_size = 0;
  Device device = Device::cpu();
  int64_t token_stride = head_size;
  int64_t head_stride = tokens * token_stride;
  int64_t batch_stride = heads * head_stride;
};

using KvView = BasicKvView<void*>;
using ConstKvView = BasicKvView<const void*>;

/// Borrowed scales, finite and above 0: one for all heads, or one for each.
struct KvScaleView {
  const float* data = nullptr;
  int64_t count = 1;
  Device device = Device::cpu();
};

// Both calls take views of one shape that do not overlap, and scales on the same device. The cache
// is E4M3, or uint8 that holds its bytes; states are fp32, fp16 or bf16. Neither call allocates or
// needs a workspace. On a GPU they only queue work on the stream, and can be captured in a graph.
// Building any layer on a GPU loads their kernels there; otherwise their first call does.

/// cache = e4m3(clamp(states / scale, -448, 448)), with the quotient in fp32. NaN stays NaN.
void store_kv(const ConstKvView& states, const KvScaleView& scales, const KvView& cache,
              const RunContext& context = {});

/// states = cache * scale, with the product in fp32.
void load_kv(const ConstKvView& cache, const KvScaleView& scales, const KvView& states,
             const RunContext& context = {});

}  // namespace sprat
