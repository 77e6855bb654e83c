#pragma once

// A thread's piece of a row, in the small kernels that work along rows.

#include "cuda/device/pairs.cuh"
#include "cuda/route_kernels.h"

namespace sprat::cuda {

using RowPiece = float[kThreadColumns];

/// From bf16.
SPRAT_DEVICE void widen(uint4 piece, RowPiece& values) {
  const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
  for (int i = 0; i < kThreadColumns; i += 2) {
    const float2 pair = Pair<Operand::BF16>::to_floats(words[i / 2]);
    values[i] = pair.x;
    values[i + 1] = pair.y;
  }
}

/// From fp32.
SPRAT_DEVICE void widen(uint4 low, uint4 high, RowPiece& values) {
  const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) values[i] = __uint_as_float(words[i]);
}

template <Operand kOperand>
SPRAT_DEVICE uint4 narrow(const RowPiece& values) {
  const auto word = [&](int i) { return Pair<kOperand>::from_floats(values[i], values[i + 1]); };
  return {word(0), word(2), word(4), word(6)};
}

SPRAT_DEVICE void store(const OutputRows& rows, int row, int column, const RowPiece& values) {
  std::byte* out = rows.at(row, column);
  const uint4 piece =
      rows.dtype == DType::BF16 ? narrow<Operand::BF16>(values) : narrow<Operand::F16>(values);
  if (rows.stores_pieces && rows.dtype != DType::F32) {
    *reinterpret_cast<uint4*>(out) = piece;
    return;
  }
  if (rows.stores_pieces) {
    reinterpret_cast<float4*>(out)[0] = {values[0], values[1], values[2], values[3]};
    reinterpret_cast<float4*>(out)[1] = {values[4], values[5], values[6], values[7]};
    return;
  }
  const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    const bool is_inside = column + i < rows.columns;
    if (rows.dtype == DType::F32) {
      store_if(is_inside, out + 4 * i, __float_as_uint(values[i]));
    } else {
      store_if(is_inside, out + 2 * i, static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16)));
    }
  }
}

}  // namespace sprat::cuda
