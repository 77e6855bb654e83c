#pragma once

// What the roles in a block of the wgmma kernel have in common.

#include "cuda/device/ring.cuh"
#include "cuda/device/tile_reader.cuh"
#include "cuda/device/wgmma.cuh"

namespace sprat::cuda {

template <int kFormatIndex, Operand kOperandType, BlockTile kBlockTile>
struct WgmmaBlock {
  static constexpr Operand kOperand = kOperandType;
  static constexpr int kWarpTiles = kBlockTile.warp_tiles;
  static constexpr int kTokens = kBlockTile.tokens;
  static constexpr int kRows = kBlockTile.rows();
  static constexpr int kPanels = kRows / kPanelRows;
  static constexpr bool kIsTransposed = kBlockTile.is_transposed;
  /// Tensor cores keep too few bits of an E4M3 sum to carry it far.
  static constexpr bool kPromotes = kOperand == Operand::E4M3;
  using Reader = TileReader<kFormatIndex, kOperand, kPromotes ? Scaling::Sums : Scaling::Weights>;
  /// The tensor cores read the codes from shared memory.
  static constexpr bool kCodesAreOperands =
      size_of(kOperand) == 1 && bits_of(kFormats[kFormatIndex].code) == 8;
  static constexpr int kPanelCodeBytes = kPanelTiles * Reader::kCodeBytes;
  static constexpr int kChunkBytes = Reader::kSteps * kStepBytes;
  static constexpr int kBoxes = kChunkBytes / WgmmaSchedule::kBoxBytes;

  static constexpr BlockTile tile() { return kBlockTile; }

  /// The grid is (first task, split or side of a pair), and a cluster is one column of it.
  static SPRAT_DEVICE int split() { return static_cast<int>(blockIdx.y); }
  static SPRAT_DEVICE unsigned first_task() { return blockIdx.x; }
  static SPRAT_DEVICE unsigned task_stride() { return gridDim.x; }

  /// Every other wave runs backwards. An expert's wider and narrower groups alternate in the list,
  /// and a fixed stride could give a block only the wider ones.
  static SPRAT_DEVICE unsigned group_task(unsigned wave) {
    return wave * task_stride() + (wave % 2 == 0 ? first_task() : task_stride() - 1 - first_task());
  }

  SPRAT_DEVICE int teams() const { return kWarpTiles == 1 && !kIsTransposed ? schedule.teams : 1; }
  SPRAT_DEVICE int row_block(BlockOrder::Position position) const {
    return schedule.is_paired ? 2 * position.row_block + split() : position.row_block;
  }
  SPRAT_DEVICE int task_rows() const { return teams() == 1 ? kRows : kRows / 2; }
  SPRAT_DEVICE int first_chunk() const {
    return schedule.is_paired ? 0 : split() * schedule.split_chunks;
  }
  /// Of each task. A stage has a chunk for each team.
  SPRAT_DEVICE int stages() const {
    const int chunks = min(schedule.split_chunks, product.weights.chunks - first_chunk());
    return teams() == 1 ? chunks : chunks >> 1;
  }

  /// Otherwise the sums of a split overwrite the ring.
  SPRAT_DEVICE bool has_room_for_sums() const { return schedule.sums_offset != 0; }

  /// Every thread of a cluster calls both. After the second, every block can receive sums: as soon
  /// as it has started, or once it has finished with its ring.
  SPRAT_DEVICE void greet_cluster() const {
    if (has_room_for_sums()) ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  }
  SPRAT_DEVICE void meet_cluster() const {
    if (!has_room_for_sums()) ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();
  }

  SPRAT_DEVICE int panel_bytes() const { return schedule.panel_bytes; }
  SPRAT_DEVICE bool has_chunk_scales() const {
    return kIsTransposed ||
           (kPromotes && kCodesAreOperands && product.inputs.chunk_scales != nullptr);
  }
  SPRAT_DEVICE int stage_bytes(int width) const {
    return schedule.stage_bytes_at(width, kChunkBytes);
  }
  SPRAT_DEVICE OutputLayout output_layout() const { return {tile(), product.activates}; }

  /// In a stage. Transposed, the tensor cores read the codes of two panels at once.
  SPRAT_DEVICE int codes_offset(int panel) const {
    return panel * (kIsTransposed ? kPanelCodeBytes : panel_bytes());
  }
  SPRAT_DEVICE int factors_offset(int panel) const {
    if constexpr (!kIsTransposed) return codes_offset(panel) + kPanelCodeBytes;
    return kPanels * kPanelCodeBytes + panel * (panel_bytes() - kPanelCodeBytes);
  }

  const Product& product;
  const WgmmaSchedule& schedule;
};

}  // namespace sprat::cuda
