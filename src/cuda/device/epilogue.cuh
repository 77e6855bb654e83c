#pragma once

// A block of sums is a lane's sums for a pair of rows and two tokens: x and y belong to the first
// row, x and z to the first token.

#include "core/activate.h"
#include "cuda/device/pairs.cuh"
#include "cuda/product.h"

namespace sprat::cuda {

/// From the order of an MMA's result.
template <class T>
SPRAT_DEVICE float4 sum_block(const T* sums) {
  return {static_cast<float>(sums[0]), static_cast<float>(sums[1]), static_cast<float>(sums[2]),
          static_cast<float>(sums[3])};
}

SPRAT_DEVICE float4 add(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

/// Adds up `count` partial sums, `stride` apart, always in the same order.
SPRAT_DEVICE float4 add_partial_sums(const float4* partial, int count, int stride) {
  constexpr int kBatch = 4;  // Loads in flight.
  float4 total{};
#pragma unroll 1
  for (; count > 0; count -= kBatch, partial += kBatch * stride) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      total = add(total, i < count ? partial[i * stride] : float4{});
    }
  }
  return total;
}

SPRAT_DEVICE float4 scale_tokens(float4 block, float first, float second) {
  return {block.x * first, block.y * second, block.z * first, block.w * second};
}

/// `result_scale` is the tile reader's.
SPRAT_DEVICE float4 apply_terms(float4 block, const RowTerms& terms, float result_scale) {
  const float first = terms.scale[0] * result_scale;
  const float second = terms.scale[1] * result_scale;
  return {fmaf(block.x, first, terms.bias[0]), fmaf(block.y, first, terms.bias[0]),
          fmaf(block.z, second, terms.bias[1]), fmaf(block.w, second, terms.bias[1])};
}

/// Where a block's outputs go.
struct Corner {
  int row;
  int token;
  int token_gap;  ///< To the second token.
  int end_token;
};

/// Nothing is stored past the last row, or from `end_token` on.
template <int kCount>
SPRAT_DEVICE void store_blocks(const Product& product, const Corner (&corners)[kCount],
                               const float4 (&blocks)[kCount]) {
  const Outputs& outputs = product.outputs;
  // The type is chosen outside this loop, and the loop is free of branches.
  const auto store_as = [&](int element_bytes, auto store) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Corner corner = corners[i];
      const int tokens_left =
          corner.row < product.weights.rows ? corner.end_token - corner.token : 0;
      const bool has_second_row = corner.row + 1 < product.weights.rows;
      std::byte* address =
          outputs.data + corner.token * outputs.stride_bytes + corner.row * element_bytes;
      store(address, tokens_left > 0, has_second_row, blocks[i].x, blocks[i].z);
      store(address + corner.token_gap * outputs.stride_bytes, tokens_left > corner.token_gap,
            has_second_row, blocks[i].y, blocks[i].w);
    }
  };
  const auto narrow = [is_bf16 = outputs.dtype == DType::BF16](float first, float second) {
    return is_bf16 ? Pair<Operand::BF16>::from_floats(first, second)
                   : Pair<Operand::F16>::from_floats(first, second);
  };
  if (outputs.stores_pairs) {
    store_as(2, [&](std::byte* address, bool is_inside, bool /*has_second_row*/, float first,
                    float second) { store_if(is_inside, address, narrow(first, second)); });
  } else if (outputs.dtype == DType::F32) {
    store_as(
        4, [&](std::byte* address, bool is_inside, bool has_second_row, float first, float second) {
          store_if(is_inside, address, __float_as_uint(first));
          store_if(is_inside && has_second_row, address + 4, __float_as_uint(second));
        });
  } else {
    store_as(
        2, [&](std::byte* address, bool is_inside, bool has_second_row, float first, float second) {
          const uint32_t pair = narrow(first, second);
          store_if(is_inside, address, static_cast<uint16_t>(pair));
          store_if(is_inside && has_second_row, address + 2, static_cast<uint16_t>(pair >> 16));
        });
  }
}

/// As `store_blocks`, where the two rows are a gate and an up row.
SPRAT_DEVICE void store_activated(const Product& product, Corner corner, float4 block) {
  const int64_t stride = product.outputs.stride_bytes;
  const int tokens_left = corner.row < product.weights.rows ? corner.end_token - corner.token : 0;
  std::byte* address = product.outputs.data + corner.token * stride + corner.row;
  const uint32_t both =
      Pair<Operand::BF16>::from_floats(activate(product.activation, block.x, block.z),
                                       activate(product.activation, block.y, block.w));
  store_if(tokens_left > 0, address, static_cast<uint16_t>(both));
  store_if(tokens_left > corner.token_gap, address + corner.token_gap * stride,
           static_cast<uint16_t>(both >> 16));
}

}  // namespace sprat::cuda
