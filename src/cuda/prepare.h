#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/layout.h"
#include "cuda/routes.h"

namespace sprat::cuda {

/// The arguments of the prepare stage, which scales, rounds, gathers and converts inputs into what
/// the matrix kernels read. One block takes each token, or each route.
struct Preparation {
  /// Each thread converts this many columns at a time.
  static constexpr int kPieceColumns = kStepColumns;
  static constexpr int kMostThreads = 1024;
  static constexpr int kMostSharedBytes = 96 * 1024;

  const std::byte* source;
  int64_t source_stride_bytes;
  int columns;
  int packed_columns;
  const int32_t* source_columns;  ///< Null in natural order.
  const float* input_scales;      ///< May be null.
  InputFormat rounding;
  const StoredGrid* stored_grid;  ///< Completes `rounding`; null if inputs are not rounded.
  /// For rounding per group: how many neighbouring lanes hold a group, or 0 if groups are scattered
  /// over the pieces, which only 16-bit operands allow.
  int group_lanes;
  /// Divide each token by a power of two that fits it into fp16's range.
  bool fits_range;
  /// Copy the row to shared memory first, where a gather costs less.
  bool stages_row;

  std::byte* operands;  ///< [token][packed column]
  float* token_scales;  ///< NaN for a token with an input that is not finite.
  /// Both [group][padded token]. The matrix kernel multiplies 8-bit operands by these scales;
  /// otherwise they are scratch for scattered groups.
  float* group_scales;
  float* group_zero_points;
  int64_t padded_tokens;

  // In a mixture-of-experts layer, results go to the route's slot, the tables above are those of
  // its expert, and its weight, if any, multiplies the inputs.
  Routes routes;
  Places places;
  bool reads_tokens;  ///< The source has a row for each token, and not for each slot.
};

/// The kernel for inputs of that type.
const void* prepare_kernel(DType dtype, Operand operand);

}  // namespace sprat::cuda
