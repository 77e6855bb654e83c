#pragma once

// What the wgmma kernel and its launch must agree on.
//
// A task is one block of the output: all of the tile's rows, by up to its tokens. Shared memory has
// the barriers, then a ring of slots of any size. A task takes one slot for each stage of its
// weights and inputs, and then one through which its outputs leave.

#include <cuda.h>

#include "cuda/kernel_table.h"
#include "cuda/product.h"

namespace sprat::cuda {

/// Slots start on a multiple of this, as the swizzle needs. The ring starts on the first.
inline constexpr int kSlotAlignment = 1024;

struct WgmmaSchedule {
  static constexpr int kGroupThreads = kPanelTiles * kWarpLanes;
  static constexpr int kConsumerGroups = 2;
  static constexpr int kConsumerWarps = kConsumerGroups * kPanelTiles;
  static constexpr int kConsumerThreads = kConsumerGroups * kGroupThreads;
  static constexpr int kThreads = kConsumerThreads + kGroupThreads;
  static constexpr int kMostSplits = 8;
  /// The width of a tensor copy, and the period of its swizzle.
  static constexpr int kBoxBytes = 128;
  /// Groups differ in size, so their slots are copied in boxes of these two sizes.
  static constexpr int kGroupBoxTokens = 64;
  static constexpr int kShortBoxTokens = 16;
  static constexpr int kMostSlots = 14;  ///< In use at once.
  /// A consumer waits for one stage while it holds another, and the end of the ring can waste a
  /// third.
  static constexpr int kFewestStages = 3;

  BlockOrder order;
  int panel_bytes = 0;              ///< Of one chunk.
  bool reads_weights_once = false;  ///< So L2 should rather keep other data.
  unsigned stage_step = 0;          ///< From a panel's share of one stage to that of the next.
  // A stage's slot has the weights, each team's input scales, and each team's inputs as boxes.
  int scales_offset = 0;
  int inputs_offset = 0;
  // In a linear layer.
  int task_tokens = 0;
  int stage_bytes = 0;
  int lap_stages = 0;  ///< That the ring holds.

  int splits = 1;  ///< Blocks in a cluster, which divide the chunks among them.
  /// With 2, a task has half the tile's rows, and the warpgroups take turns at its chunks, of which
  /// there is an even number.
  int teams = 1;
  int split_chunks = 0;  ///< For each block; the last may have fewer, but has some.
  /// Instead of a split, a cluster is a pair of blocks with neighbouring rows, and `order` counts
  /// pairs. Each block copies half of every box of inputs, to both.
  bool is_paired = false;
  int ring_bytes = 0;
  /// A block has one task, and adds up and stores its sums without an output slot. They meet at
  /// `sums_offset` from the ring's start, and the terms lie at `terms_offset`.
  bool stores_directly = false;
  int sums_offset = 0;
  int terms_offset = 0;

  /// `chunk_bytes` is of one token.
  constexpr int stage_bytes_at(int width, int chunk_bytes) const {
    return inputs_offset + teams * width * chunk_bytes;
  }

  /// Small tiles leave room for a second block, which can be the next kernel's.
  static constexpr int blocks_per_multiprocessor(BlockTile tile) {
    return tile.warp_tiles * tile.tokens <= 64 ? 2 : 1;
  }
  /// Of a thread at the launch. Middling tiles leave room for the kernel that rounds their inputs.
  static constexpr int registers(BlockTile tile) {
    if (blocks_per_multiprocessor(tile) == 2) return 80;
    return tile.warp_tiles * tile.tokens <= 128 ? 128 : 168;
  }
};

/// The inputs as rows of bytes, cut into boxes that are zero past either edge.
struct InputMaps {
  CUtensorMap boxes;
  CUtensorMap short_boxes;  ///< Only for groups.
};

/// The step between the widths near that many tokens. Each width has a loop of its own.
constexpr int width_granule(BlockTile tile, int tokens) {
  if (tile.is_transposed) return 2 * kPanelRows / tile.warp_tiles;
  return tokens <= 160 ? 16 : 32;
}

/// The tokens that a task of that many multiplies.
constexpr int task_width(BlockTile tile, int tokens) {
  return ((tokens - 1) | (width_granule(tile, tokens) - 1)) + 1;
}

/// The tokens that a consumer finishes for a task of that width, in runs that are long enough to
/// hide their latency.
constexpr int finished_tokens(int width) { return width <= 16 ? 16 : round_up(width, 32); }

/// An output slot has the terms, which are those of the rows and then the tokens' scales, and then
/// each token's 16-bit outputs.
struct OutputLayout {
  constexpr OutputLayout(BlockTile tile, bool activates)
      : scales_offset(tile.rows() / 2 * sizeof(RowTerms)),
        terms_bytes(scales_offset + tile.tokens * sizeof(float)),
        token_bytes(activates ? tile.rows() : 2 * tile.rows()),
        pitch(token_bytes + kPieceBytes) {}

  constexpr int bytes(int width) const {
    return round_up<unsigned>(terms_bytes + finished_tokens(width) * pitch, kSlotAlignment);
  }

  int scales_offset;
  int terms_bytes;
  int token_bytes;
  int pitch;  ///< Padded so that a warp's stores go to different banks.
};

}  // namespace sprat::cuda
