#pragma once

// The arguments of the matrix kernels, and the arithmetic that a launch and its kernel must agree
// on.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "cuda/layout.h"
#include "cuda/routes.h"
#include "sprat/activation.h"

namespace sprat::cuda {

/// An MMA step takes this many bytes of each token, whatever the operand type.
inline constexpr int kStepBytes = 32;
/// Tokens in one B fragment.
inline constexpr int kGroupTokens = 8;
/// A warp's sums for one tile and one group of tokens: four for each lane.
inline constexpr int kSumBlockBytes = kWarpLanes * 4 * sizeof(float);

/// What a block may use on every GPU from Ampere on, and on Hopper.
inline constexpr int kPortableSharedBytes = 99 * 1024;
inline constexpr int kHopperSharedBytes = 227 * 1024;
/// The driver keeps this much more for each block.
inline constexpr int kReservedSharedBytes = 1024;

struct Weights {
  const std::byte* tiles = nullptr;
  const RowTerms* row_terms = nullptr;
  TileLayout layout;
  int rows = 0;
  int panels = 0;
  int chunks = 0;

  /// Of the image that many bytes further on.
  constexpr const RowTerms* row_terms_at(uint64_t image_offset) const {
    const uint64_t skipped = image_offset / sizeof(RowTerms);
    return row_terms + skipped;
  }
};

/// Tokens in the operand type and in packed column order. Rows start on 16 bytes.
struct Inputs {
  const std::byte* data = nullptr;
  int64_t stride_bytes = 0;
  int row_bytes = 0;  ///< A multiple of 16. Columns past it count as 0.
  int tokens = 0;
  const float* token_scales = nullptr;  ///< Null, or one for each token.
  const float* chunk_scales = nullptr;  ///< For E4M3 operands only: null, or [chunk][token].
};

struct Outputs {
  std::byte* data = nullptr;
  int64_t stride_bytes = 0;
  DType dtype = DType::F32;
  bool stores_pairs = false;  ///< 16-bit, with every pair of rows whole and aligned.
  /// 16-bit, and every row has room for whole aligned pieces. Groups' buffers do, whatever this
  /// says.
  bool stores_pieces = false;
};

struct Product {
  Weights weights;
  Inputs inputs;
  Outputs outputs;

  // For a mixture-of-experts layer, whose tokens are slots.
  Places places{};
  Groups groups{};
  /// Each pair of rows is a gate and an up row, stored as one bf16. The wgmma kernel, which has
  /// a copy of the function for each sum, does this only for those that `is_sigmoid_gate`.
  bool activates = false;
  Activation activation{};
};

/// The order in which blocks take the output: a band of tokens at a time, so that the band's inputs
/// stay in L2 while the weights stream past.
struct BlockOrder {
  int row_blocks = 0;
  int token_blocks = 0;
  int band_blocks = 0;

  struct Position {
    int row_block;
    int token_block;
  };

  constexpr unsigned count() const { return row_blocks * token_blocks; }

  constexpr Position at(unsigned index) const {
    if (token_blocks == 1) return {static_cast<int>(index), 0};
    if (band_blocks == 1)
      return {static_cast<int>(index % row_blocks), static_cast<int>(index / row_blocks)};
    const unsigned first = index / (band_blocks * row_blocks) * band_blocks;
    const unsigned width = std::min<unsigned>(token_blocks - first, band_blocks);
    const unsigned within = index - first * row_blocks;
    return {static_cast<int>(within / width), static_cast<int>(first + within % width)};
  }
};

/// The mma.sync kernel's block: teams take turns at the chunks, and a team's warps take different
/// rows and share their inputs. Shared memory holds each team's stages, then the row terms.
struct MmaSchedule {
  static constexpr int kStages = 2;

  /// The grid is ((row block, token block in band), band) as in `BlockOrder`, or (row block,
  /// group).
  int band_shift = 0;
  unsigned share_bytes = 0;  ///< Of one panel and chunk.
  unsigned round_bytes = 0;  ///< From one of a team's chunks to its next.
  int inputs_offset = 0;     ///< In a stage, which starts with the weights.
  int stage_bytes = 0;
  int row_terms_offset = 0;  ///< Past the stages, and past the sums that later overwrite them.

  /// A team of several warps takes one of the block's barriers.
  static constexpr int most_teams(int team_warps) { return team_warps == 1 ? 32 : 8 / team_warps; }

  /// Padded so that ldmatrix reads each of 8 tokens from different banks.
  static constexpr int input_pitch(Format format, Operand operand) {
    return format.chunk_columns() * size_of(operand) + kPieceBytes;
  }
};

}  // namespace sprat::cuda
