#pragma once

// What the kernels of the prepare stage share.

#include <cuda_fp8.h>

#include "core/input_rounding.h"
#include "cuda/device/route_weight.cuh"
#include "cuda/prepare.h"

namespace sprat::cuda {

inline constexpr int kPieceColumns = Preparation::kPieceColumns;
using Piece = float[kPieceColumns];

/// What one job reads and writes.
struct Assignment {
  SPRAT_DEVICE Assignment(const Preparation& job, unsigned index) : source_row(index), row(index) {
    const Routes& routes = job.routes;
    if (routes.ids == nullptr) return;
    const auto token = static_cast<int>(index / routes.top_k);
    const auto choice = static_cast<int>(index % routes.top_k);
    const int expert = routes.expert(token, choice);
    row = routes.slot(token, choice);
    source_row = job.reads_tokens ? token : row;
    factor = route_weight(routes, token, choice);
    image_offset = expert < 0 ? -1 : job.places.offset(expert);
  }

  /// A section of the first image, moved to this job's.
  template <class T>
  SPRAT_DEVICE const T* own(const T* section) const {
    if (section == nullptr) return nullptr;
    return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(section) + image_offset);
  }

  int source_row;
  int row;
  float factor = 1;
  int64_t image_offset = 0;  ///< Negative if there is nothing to do.
};

SPRAT_DEVICE InputGrid completed_grid(InputFormat format, StoredGrid stored, float lowest,
                                      float highest) {
  format.scale = stored.scale;
  format.zero_point = stored.zero_point;
  return input_grid(format, lowest, highest);
}

template <Operand kOperand>
SPRAT_DEVICE void clamp_to_grid(Piece& piece, float scale) {
  constexpr bool kIsInt8 = kOperand == Operand::Int8;
#pragma unroll
  for (float& input : piece) {
    input = fminf(fmaxf(input, (kIsInt8 ? -128 : -kE4m3Max) * scale),
                  (kIsInt8 ? 127 : kE4m3Max) * scale);
  }
}

/// Stores one piece as int8 or E4M3 codes, in the order of layout.h. These are the codes of
/// `round_input`, from cheaper instructions, for inputs within the grid.
template <Operand kOperand>
SPRAT_DEVICE void store_codes(const Piece& piece, float scale, std::byte* out) {
  constexpr bool kIsInt8 = kOperand == Operand::Int8;
  const float reciprocal = scale > 0 ? __frcp_rn(scale) : 0;
  const auto steps = [&](int i) {
    const float input = piece[i];
    // One step of refinement gives the correctly rounded quotient, as it does inside a division.
    const float estimate = input * reciprocal;
    return fmaf(fmaf(-estimate, scale, input), reciprocal, estimate);
  };
  const auto word = [&](int t) -> uint32_t {
    const float4 four{steps(2 * t), steps(2 * t + 8), steps(2 * t + 1), steps(2 * t + 9)};
    if constexpr (kIsInt8) {
      // Adding this leaves the nearest integer in the lowest byte.
      const auto rounded = [](float value) { return __float_as_uint(value + 0x1.8p23F); };
      return __byte_perm(__byte_perm(rounded(four.x), rounded(four.y), 0x40),
                         __byte_perm(rounded(four.z), rounded(four.w), 0x40), 0x5410);
    } else {
      return __nv_fp8x4_e4m3(four).__x;
    }
  };
  *reinterpret_cast<uint4*>(out) = {word(0), word(1), word(2), word(3)};
}

}  // namespace sprat::cuda
