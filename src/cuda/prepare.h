#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/layout.h"
#include "cuda/routes.h"

namespace sprat::cuda {

/// The arguments of the prepare stage, which scales, rounds, gathers and converts inputs into what
/// the matrix kernels read. Each token, or each route, is one job.
struct Preparation {
  /// Each thread converts this many columns at a time.
  static constexpr int kPieceColumns = kStepColumns;
  /// That hold one of a quantized weight's chunks.
  static constexpr int kChunkLanes = 128 / kPieceColumns;
  static constexpr int kMostThreads = 1024;
  static constexpr int kMostSharedBytes = 96 * 1024;
  /// That a thread of `quantize_kernel` holds.
  static constexpr int kMostPlainPieces = 4;
  static constexpr int kMostPlainColumns = kMostThreads * kMostPlainPieces * kPieceColumns;
  /// That a thread of the staged `reorder_kernel` takes.
  static constexpr int kReorderedColumns = 32;

  const std::byte* source;
  int64_t source_stride_bytes;
  int columns;
  int packed_columns;
  const int32_t* source_columns;  ///< Null in natural order.
  const float* input_scales;      ///< May be null.
  InputFormat rounding;
  const StoredGrid* stored_grid;  ///< Completes `rounding`; null if that needs nothing.
  /// For rounding per group: how many neighbouring lanes hold a group, or 0 if groups are scattered
  /// over the pieces, which only 16-bit operands allow.
  int group_lanes;
  /// Divide each token by a power of two that fits it into fp16's range.
  bool fits_range;
  /// Copy the row to shared memory first, where a gather costs less.
  bool stages_row;

  std::byte* operands;  ///< [token][packed column]
  float* token_scales;  ///< NaN for a token with an input that is not finite.
  /// Both [group][row]. The matrix kernel multiplies 8-bit operands by these scales;
  /// otherwise they are scratch for scattered groups.
  float* group_scales;
  float* group_zero_points;
  int64_t rows;

  // In a mixture-of-experts layer, results go to the route's slot, the tables above are those of
  // its expert, and its weight, if any, multiplies the inputs.
  Routes routes;
  Places places;
  bool reads_tokens;  ///< The source has a row for each token, and not for each slot.
  int jobs;
};

/// The kernel for inputs of that type. A block takes one job.
const void* prepare_kernel(DType dtype, Operand operand);

/// A faster kernel for the usual job, which only rounds 16-bit rows of whole aligned pieces to 8
/// bits. A block is (thread in row, row), and a thread takes 1 or up to `kMostPlainPieces`. With
/// groups it writes no token scales: a group that is not finite gets NaN for its own.
const void* quantize_kernel(DType dtype, Operand operand, int thread_pieces);

/// Faster kernels for act-order, which only move the values of 16-bit rows of whole aligned pieces.
/// One reads them where they are, which suits a few rows. The other needs shared memory for a row
/// and one more piece.
const void* reorder_kernel(bool stages_row);

}  // namespace sprat::cuda
