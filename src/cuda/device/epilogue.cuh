#pragma once

#include "core/activate.h"
#include "cuda/device/pairs.cuh"
#include "cuda/product.h"

namespace sprat::cuda {

/// A lane's sums for two rows and two tokens, in the order of an MMA's result: x and y belong to
/// the first row, x and z to the first token.
template <class T>
SPRAT_DEVICE float4 sum_block(const T* sums) {
  return {static_cast<float>(sums[0]), static_cast<float>(sums[1]), static_cast<float>(sums[2]),
          static_cast<float>(sums[3])};
}

/// Adds up `count` partial sums, `stride` apart, always in the same order.
SPRAT_DEVICE float4 add_partial_sums(const float4* partial, int count, int stride) {
  constexpr int kBatch = 4;  // Loads in flight.
  float4 total{};
#pragma unroll 1
  for (; count > 0; count -= kBatch, partial += kBatch * stride) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float4 next = i < count ? partial[i * stride] : float4{};
      total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
    }
  }
  return total;
}

/// Multiplies blocks of sums, `kGroupTokens` apart from `token` on, by their tokens' scales.
template <int kCount>
SPRAT_DEVICE void scale_tokens(const Inputs& inputs, int token, float4 (&blocks)[kCount]) {
  if (inputs.token_scales == nullptr) return;
  const auto* scales = reinterpret_cast<const float2*>(inputs.token_scales + token);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float2 scale = scales[i * kGroupTokens / 2];
    const float4 sums = blocks[i];
    blocks[i] = {sums.x * scale.x, sums.y * scale.y, sums.z * scale.x, sums.w * scale.y};
  }
}

/// Finishes and stores blocks of sums for rows `row` and `row + 1`, `kGroupTokens` apart from
/// `token` on. Nothing is stored past the last row, or from `end_token` on.
template <int kCount>
SPRAT_DEVICE void store_blocks(const Product& product, const RowTerms& terms, int row, int token,
                               int end_token, float4 (&blocks)[kCount]) {
  const Outputs& outputs = product.outputs;
  scale_tokens(product.inputs, token, blocks);
  const int tokens_left = row < product.weights.rows ? end_token - token : 0;
  const bool has_second_row = row + 1 < product.weights.rows;
  // The type is chosen outside this loop, and the loop is free of branches.
  const auto store_as = [&](int element_bytes, auto store) {
    std::byte* address = outputs.data + token * outputs.stride_bytes + row * element_bytes;
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const float4 sums = blocks[i / 2];
      store(address + i % 2 * outputs.stride_bytes, i / 2 * kGroupTokens + i % 2 < tokens_left,
            fmaf(i % 2 == 0 ? sums.x : sums.y, terms.scale[0], terms.bias[0]),
            fmaf(i % 2 == 0 ? sums.z : sums.w, terms.scale[1], terms.bias[1]));
      if (i % 2 == 1) address += kGroupTokens * outputs.stride_bytes;
    }
  };
  const auto narrow = [is_bf16 = outputs.dtype == DType::BF16](float first, float second) {
    return is_bf16 ? Pair<Operand::BF16>::from_floats(first, second)
                   : Pair<Operand::F16>::from_floats(first, second);
  };
  if (outputs.stores_pairs) {
    store_as(2, [&](std::byte* address, bool is_inside, float first, float second) {
      store_if(is_inside, address, narrow(first, second));
    });
  } else if (outputs.dtype == DType::F32) {
    store_as(4, [&](std::byte* address, bool is_inside, float first, float second) {
      store_if(is_inside, address, __float_as_uint(first));
      store_if(is_inside && has_second_row, address + 4, __float_as_uint(second));
    });
  } else {
    store_as(2, [&](std::byte* address, bool is_inside, float first, float second) {
      const uint32_t pair = narrow(first, second);
      store_if(is_inside, address, static_cast<uint16_t>(pair));
      store_if(is_inside && has_second_row, address + 2, static_cast<uint16_t>(pair >> 16));
    });
  }
}

/// As `store_blocks`, where the two rows are a gate and an up row.
template <int kCount>
SPRAT_DEVICE void store_activated(const Product& product, const Activation& activation,
                                  const RowTerms& terms, int row, int token, int end_token,
                                  float4 (&blocks)[kCount]) {
  const int64_t stride = product.outputs.stride_bytes;
  scale_tokens(product.inputs, token, blocks);
  const int tokens_left = row < product.weights.rows ? end_token - token : 0;
  std::byte* address = product.outputs.data + token * stride + row / 2 * sizeof(uint16_t);
#pragma unroll
  for (int i = 0; i < kCount; ++i, address += kGroupTokens * stride) {
    const auto activated = [&](float gate, float up) {
      return activate(activation, fmaf(gate, terms.scale[0], terms.bias[0]),
                      fmaf(up, terms.scale[1], terms.bias[1]));
    };
    const uint32_t both = Pair<Operand::BF16>::from_floats(activated(blocks[i].x, blocks[i].z),
                                                           activated(blocks[i].y, blocks[i].w));
    store_if(i * kGroupTokens < tokens_left, address, static_cast<uint16_t>(both));
    store_if(i * kGroupTokens + 1 < tokens_left, address + stride,
             static_cast<uint16_t>(both >> 16));
  }
}

}  // namespace sprat::cuda
