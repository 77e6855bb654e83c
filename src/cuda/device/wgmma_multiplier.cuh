#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/wgmma_block.cuh"

namespace sprat::cuda {

/// A consumer thread's sums for one task, and the loops over its stages. A running MMA takes about
/// half of the register file's bandwidth, so other instructions are far from free beside it.
template <class Block>
class WgmmaMultiplier {
  using Reader = typename Block::Reader;
  static constexpr Operand kOperand = Block::kOperand;
  static constexpr int kWarpTiles = Block::kWarpTiles;
  static constexpr int kSteps = Reader::kSteps;
  /// The sums lie in tiles, each the result of one MMA at the full width.
  static constexpr int kTiles =
      Block::kIsTransposed ? kWarpTiles * Block::kTokens / 128 : kWarpTiles;
  static constexpr int kTileSums = kWarpTiles * Block::kTokens / 2 / kTiles;
  /// Transposed, from one of a warpgroup's tiles to the next.
  static constexpr int kTileTokens = 2 * kPanelRows / kWarpTiles;
  static constexpr int kTileBlocks = kTileSums / 4;

 public:
  using Sums = float[kTiles][kTileSums];
  static constexpr int kBlocks = kTiles * kTileBlocks;
  /// From a block's first token to its second.
  static constexpr int kTokenGap = Block::kIsTransposed ? 8 : 1;

  SPRAT_DEVICE WgmmaMultiplier(Block block, Ring& ring, int group)
      : block_(block), ring_(ring), group_(group), stages_(block.stages()) {
    const WgmmaSchedule& schedule = block.schedule;
    const TileLayout& tile = block.product.weights.layout;
    const int team_token = block.teams() == 1 ? 0 : group * schedule.task_tokens;
    const int factors = block.factors_offset(first_panel());
    inputs_ = uniform(schedule.inputs_offset +
                      (Block::kIsTransposed ? tile_token(0) : team_token) * Block::kChunkBytes);
    codes_ = uniform(block.codes_offset(first_panel()));
    scales_ = kept(schedule.scales_offset + (team_token + token_of(0)) * sizeof(float));
    // Transposed, every lane reads the scales of a panel's first rows.
    const LaneOffsets own =
        Block::kIsTransposed
            ? LaneOffsets{0, factors, 0}
            : Reader::locate(codes_ + panel_tile() * Reader::kCodeBytes,
                             factors + panel_tile() * tile.factor_bytes, tile, lane());
    own_ = {kept(own.codes), kept(own.scales), kept(own.zeros)};
  }

  /// Takes the next task's stages from the ring.
  SPRAT_DEVICE void multiply(int width, Sums& sums) {
    stage_bytes_ = block_.stage_bytes(width);
    multiply_within<task_width(Block::tile(), 1), Block::kTokens>(width, sums);
  }

  /// A task uses the first blocks.
  static constexpr int blocks_of(int width) { return width * kWarpTiles / kGroupTokens; }

  static SPRAT_DEVICE float4 block(const Sums& totals, int index) {
    if constexpr (!Block::kIsTransposed)
      return sum_block(&totals[index % kTiles][index / kTiles * 4]);
    // Eight columns of an MMA are the even rows of a tile, and the next eight its odd rows.
    const auto* sums = &totals[index / kTileBlocks][index % kTileBlocks / 2 * 8 + index % 2];
    return {sums[0], sums[2], sums[4], sums[6]};
  }

  /// Of a block, among the task's pairs of rows.
  SPRAT_DEVICE int pair_of(int index) const {
    if constexpr (Block::kIsTransposed) {
      return first_panel() * kPanelRows / 2 + index % kTileBlocks / 2 * kTileRowPairs +
             lane() % 4 * 2 + index % 2;
    }
    const int panel = (block_.teams() == 1 ? first_panel() : 0) + index % kTiles;
    return (panel * kPanelTiles + panel_tile()) * kTileRowPairs + lane() / 4;
  }

  /// Of a block, among the task's tokens.
  SPRAT_DEVICE int token_of(int index) const {
    if constexpr (!Block::kIsTransposed) return index / kTiles * kGroupTokens + lane() % 4 * 2;
    return tile_token(index / kTileBlocks) + panel_tile() * kTileRows + lane() / 4;
  }

 private:
  /// A stage in shared memory, as this warpgroup sees it.
  struct Stage {
    unsigned number;
    const std::byte* data;
  };

  static SPRAT_DEVICE unsigned lane() { return threadIdx.x % kWarpLanes; }
  static SPRAT_DEVICE unsigned panel_tile() { return threadIdx.x / kWarpLanes % kPanelTiles; }

  /// Of a stage. Transposed, a warpgroup takes two panels, which both may share.
  SPRAT_DEVICE int first_panel() const {
    return Block::kIsTransposed && kWarpTiles == 1 ? 0 : group_ * kWarpTiles;
  }
  /// Transposed, the first token of one of the warpgroup's tiles.
  SPRAT_DEVICE int tile_token(int tile) const {
    return tile * kTileTokens + (kWarpTiles == 1 ? group_ * kPanelRows : 0);
  }

  template <int kLeast, int kMost>
  SPRAT_DEVICE void multiply_within(int width, Sums& totals) {
    if constexpr (kLeast == kMost) {
      multiply_at<kLeast>(totals);
    } else {
      constexpr int kUpper = task_width(Block::tile(), (kLeast + kMost) / 2 + 1);
      constexpr int kLower = kUpper - width_granule(Block::tile(), kUpper);
      if (width < kUpper) {
        multiply_within<kLeast, kLower>(width, totals);
      } else {
        multiply_within<kUpper, kMost>(width, totals);
      }
    }
  }

  template <int kWidth>
  SPRAT_DEVICE void multiply_at(Sums& totals) {
#pragma unroll
    for (int i = 0; i < kTiles * kTileSums; ++i) totals[i / kTileSums][i % kTileSums] = 0;
    if constexpr (Block::kIsTransposed) {
      multiply_transposed<kWidth>(totals);
    } else if constexpr (!Block::kCodesAreOperands && !Block::kPromotes) {
      multiply_decoded<kWidth>(totals);
    } else if constexpr (!Block::kPromotes) {
      multiply_codes<kWidth>(totals);
    } else if constexpr (Block::kCodesAreOperands) {
      promote_codes<kWidth>(totals);
    } else {
      promote_decoded<kWidth>(totals);
    }
    // Left as constants, the other sums would be set in every round of the loop.
#pragma unroll
    for (int i = 0; i < kTiles * kTileSums; ++i) {
      if (Block::kIsTransposed ? i >= kWarpTiles * kWidth / 2 : i % kTileSums >= kWidth / 2) {
        asm volatile("mov.f32 %0, 0.0;" : "=f"(totals[i / kTileSums][i % kTileSums]));
      }
    }
  }

  SPRAT_DEVICE Stage next_stage() {
    const Ring::Slot slot = ring_.take(stage_bytes_);
    ring_.wait_until_filled(slot.number);
    return {slot.number, ring_.at(slot.offset)};
  }

  SPRAT_DEVICE Fragment decode(Reader& reader, const Stage& stage, int tile, int step) const {
    return reader.read(stage.data + block_.codes_offset(tile), own_, block_.product.weights.layout,
                       step);
  }

  /// For codes that are not decoded. `panel` counts from this warpgroup's first.
  SPRAT_DEVICE float2 row_scales(const Stage& stage, int panel) const {
    return Reader::load_scales(
        stage.data + own_.scales + (block_.factors_offset(panel) - block_.factors_offset(0)),
        block_.product.weights.layout);
  }

  /// From this lane's first token.
  SPRAT_DEVICE const float* token_scales(const Stage& stage) const {
    return reinterpret_cast<const float*>(stage.data + scales_);
  }

  SPRAT_DEVICE Descriptor codes(const Stage& stage, int tile, int step) const {
    return Descriptor::of_codes(stage.data + codes_ + block_.codes_offset(tile)) +
           step * kStepBytes * kTileRowPairs;
  }

  SPRAT_DEVICE Descriptor inputs(const Stage& stage, int width, int step, int token = 0) const {
    constexpr int kBoxBytes = WgmmaSchedule::kBoxBytes;
    const int byte = step * kStepBytes;
    return Descriptor::of_inputs(stage.data + inputs_) +
           ((byte / kBoxBytes * width + token) * kBoxBytes + byte % kBoxBytes);
  }

  /// The tensor cores accumulate in registers of each loop's own: ptxas cannot pipeline MMAs of
  /// several widths on one array, and would merge the two arrays if this were a plain copy.
  template <int kCount>
  static SPRAT_DEVICE void keep(Sum<kOperand> (&sums)[kWarpTiles][kCount], Sums& totals) {
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      pin<kCount>(sums[tile]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if constexpr (kOperand == Operand::Int8) {
          asm volatile("cvt.rn.f32.s32 %0, %1;" : "=f"(totals[tile][i]) : "r"(sums[tile][i]));
        } else {
          asm volatile("add.f32 %0, %1, 0.0;" : "=f"(totals[tile][i]) : "f"(sums[tile][i]));
        }
      }
    }
  }

  /// 16-bit operands: half a chunk is decoded while the tensor cores multiply the half before it.
  /// No MMA runs from one round into the next, or ptxas would reserve every width's fragments.
  template <int kWidth>
  SPRAT_DEVICE void multiply_decoded(Sums& totals) {
    constexpr int kHalfSteps = kSteps / 2;
    float sums[kWarpTiles][kWidth / 2] = {};
    Fragment fragments[2][kWarpTiles * kHalfSteps];
    Reader readers[kWarpTiles];
    Stage stage = next_stage();
    // Short MMAs do not hide the latency of shared memory, so all codes are loaded at once.
    // Plain codes are their own fragments, which an MMA may still be reading.
    constexpr bool kLoadsAhead = kWidth <= 64 && Reader::kHasScales;
    const auto load_half = [&](const Stage& from, int half) {
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        readers[tile].load_half(from.data + block_.codes_offset(tile), own_, half);
      }
    };
    const auto decode_half = [&](int half) {
      if constexpr (!kLoadsAhead) load_half(stage, half);
#pragma unroll
      for (int i = 0; i < kWarpTiles * kHalfSteps; ++i) {
        const int tile = i % kWarpTiles;
        fragments[half][i] =
            readers[tile].decode(stage.data + block_.codes_offset(tile), own_,
                                 block_.product.weights.layout, half * kHalfSteps + i / kWarpTiles);
      }
#pragma unroll
      for (Fragment& fragment : fragments[half]) pin(fragment);
    };
    const auto multiply_half = [&](int half) {
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kWarpTiles * kHalfSteps; ++i) {
        wgmma<kOperand, kWidth>(sums[i % kWarpTiles], fragments[half][i],
                                inputs(stage, kWidth, half * kHalfSteps + i / kWarpTiles), true);
      }
      wgmma_commit();
    };
    if constexpr (kLoadsAhead) {
      load_half(stage, 0);
      load_half(stage, 1);
    }
    decode_half(0);
#pragma unroll 1
    for (int left = stages_; left > 0; --left) {
      const unsigned current = stage.number;
      multiply_half(0);
      decode_half(1);
      multiply_half(1);
      // After the last stage it is decoded once more, for nothing.
      if (left > 1) stage = next_stage();
      if constexpr (kLoadsAhead) {
        load_half(stage, 0);
        load_half(stage, 1);
      }
      wgmma_wait<1>();
      decode_half(0);
      ring_.wait_until_filled(stage.number);  // Its branch keeps the next wait from moving up.
      wgmma_wait<0>();
      ring_.hand_back(current);
    }
    keep(sums, totals);
  }

  /// Int8: the tensor cores need no help.
  template <int kWidth>
  SPRAT_DEVICE void multiply_codes(Sums& totals) {
    Sum<kOperand> sums[kWarpTiles][kWidth / 2] = {};
#pragma unroll 1
    for (int done = 0; done < stages_; ++done) {
      const Stage stage = next_stage();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kWarpTiles * kSteps; ++i) {
        const int step = i / kWarpTiles;
        wgmma<kOperand, kWidth>(sums[i % kWarpTiles], codes(stage, i % kWarpTiles, step),
                                inputs(stage, kWidth, step), true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      ring_.hand_back(stage.number - 1, done > 0);
    }
    wgmma_wait<0>();
    ring_.hand_back(ring_.next_number() - 1);
    keep(sums, totals);
  }

  // An E4M3 product's sums are promoted: added, times their scales, to totals in fp32. Meanwhile
  // the other warpgroup has the tensor cores. Registers hold such sums for 128 tokens at most.

  static constexpr int part_tokens(int width) { return width <= 128 ? width : width / 2; }

  template <int kCount>
  SPRAT_DEVICE void promote(const float (&part)[kCount], float2 rows, const Stage& stage,
                            int first_token, float* totals) const {
    if (!block_.has_chunk_scales()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        totals[i] = fmaf(part[i], i / 2 % 2 == 0 ? rows.x : rows.y, totals[i]);
      return;
    }
    const auto* scales = reinterpret_cast<const float2*>(token_scales(stage) + first_token);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float2 tokens = scales[i / 4 * kGroupTokens / 2];
      totals[i] = fmaf(part[i] * (i / 2 % 2 == 0 ? rows.x : rows.y),
                       i % 2 == 0 ? tokens.x : tokens.y, totals[i]);
    }
    __syncwarp();  // Every lane has read its scales before the stage goes back.
  }

  /// Where no scale changes, sums run over two chunks. Even with products of one sign, that keeps
  /// their error at 3e-3.
  template <int kWidth>
  SPRAT_DEVICE void promote_codes(Sums& totals) {
    constexpr int kPart = part_tokens(kWidth);
    const TileLayout& tile_layout = block_.product.weights.layout;
    int left = stages_;
    float part[kPart / 2] = {};
    const auto run_over = [&]<int kSpan>() {
#pragma unroll 1
      for (; left >= kSpan; left -= kSpan) {
        Stage stages[kSpan];
#pragma unroll
        for (int i = 0; i < kWarpTiles * kWidth / kPart; ++i) {
          const int tile = i % kWarpTiles;
          const int token = i / kWarpTiles * kPart;
          const bool is_last = i + 1 == kWarpTiles * kWidth / kPart;
          pin<kPart / 2>(part);
#pragma unroll
          for (int at = 0; at < kSpan; ++at) {
            if (i == 0) stages[at] = next_stage();
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < kSteps; ++step) {
              wgmma<kOperand, kPart>(part, codes(stages[at], tile, step),
                                     inputs(stages[at], kWidth, step, token), at + step != 0);
            }
            wgmma_commit();
          }
          if constexpr (kSpan == 2) {
            if (is_last) {
              wgmma_wait<1>();
              ring_.hand_back(stages[0].number);
            }
            wgmma_wait<0>();
            if (is_last) ring_.hand_back(stages[1].number);
            pin<kPart / 2>(part);
#pragma unroll
            for (int j = 0; j < kPart / 2; ++j) totals[tile][token / 2 + j] += part[j];
          } else {
            float2 rows = row_scales(stages[0], tile);
            pin<2>(&rows.x);
            wgmma_wait<0>();
            pin<kPart / 2>(part);
            promote(part, rows, stages[0], token, &totals[tile][token / 2]);
            if (is_last) ring_.hand_back(stages[0].number);
          }
        }
      }
    };
    if (!block_.has_chunk_scales() && tile_layout.scale_bytes == 0)
      run_over.template operator()<2>();
    run_over.template operator()<1>();
  }

  /// 4-bit codes. As each MMA of a tile's last part finishes, the next tile's fragment for that
  /// step takes its registers.
  template <int kWidth>
  SPRAT_DEVICE void promote_decoded(Sums& totals) {
    constexpr int kPart = part_tokens(kWidth);
    float part[kPart / 2] = {};
    Reader reader;
    Fragment fragments[kSteps];
    Stage stage = next_stage();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) fragments[step] = decode(reader, stage, 0, step);
#pragma unroll 1
    for (int left = stages_; left > 0; --left) {
      const Stage current = stage;
#pragma unroll
      for (int i = 0; i < kWarpTiles * kWidth / kPart; ++i) {
        const int tile = i % kWarpTiles;
        const int token = i / kWarpTiles * kPart;
        const bool ends_tile = token + kPart == kWidth;
        const float2 rows = reader.sum_scales();
#pragma unroll
        for (Fragment& fragment : fragments) pin(fragment);
        pin<kPart / 2>(part);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          wgmma<kOperand, kPart>(part, fragments[step], inputs(current, kWidth, step, token),
                                 step != 0);
          if (ends_tile || step + 1 == kSteps) wgmma_commit();
        }
        if (ends_tile) {
          // After the last stage it is decoded once more, for nothing.
          if (tile + 1 == kWarpTiles && left > 1) stage = next_stage();
          const auto replace = [&]<int kStep>() {
            wgmma_wait<kSteps - 1 - kStep>();
            fragments[kStep] = decode(reader, stage, (tile + 1) % kWarpTiles, kStep);
            pin(fragments[kStep]);
          };
          [&]<int... kStep>(std::integer_sequence<int, kStep...> /*steps*/) {
            (replace.template operator()<kStep>(), ...);
          }(std::make_integer_sequence<int, kSteps>{});
        } else {
          wgmma_wait<0>();
        }
        pin<kPart / 2>(part);
        promote(part, rows, current, token, &totals[tile][token / 2]);
      }
      ring_.hand_back(current.number);
    }
  }

  /// E4M3 with a scale for each token and panel.
  template <int kWidth>
  SPRAT_DEVICE void multiply_transposed(Sums& totals) {
    constexpr int kColumns = 2 * kPanelRows;
    constexpr int kUsedTiles = kWidth * kTiles / Block::kTokens;
    float part[kTileSums] = {};
    Stage next = next_stage();
    Descriptor next_inputs = inputs(next, kWidth, 0);
    Descriptor next_codes = codes(next, 0, 0);
#pragma unroll 1
    for (int left = stages_; left > 0; --left) {
      const Stage stage = next;
      float2 rows[2];
#pragma unroll
      for (int tile = 0; tile < kUsedTiles; ++tile) {
        pin<kTileSums>(part);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          wgmma<kOperand, kColumns>(
              part,
              next_inputs + (tile * kTileTokens * WgmmaSchedule::kBoxBytes + step * kStepBytes),
              next_codes + step * kStepBytes * kTileRowPairs, step != 0);
        }
        wgmma_commit();
        if (tile == 0) {
#pragma unroll
          for (int panel = 0; panel < 2; ++panel) {
            rows[panel] = row_scales(stage, panel);
            pin<2>(&rows[panel].x);
          }
        }
        float scales[8];  // [panel][row of a pair][token]
        const auto* tokens = token_scales(stage) + (tile * kTileTokens);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          scales[i] = (i / 2 % 2 == 0 ? rows[i / 4].x : rows[i / 4].y) * tokens[i % 2 * kTokenGap];
        }
        pin<8>(scales);
        // While the MMAs run, since the tensor cores would wait for this too.
        if (tile + 1 == kUsedTiles && left > 1) {
          next = next_stage();
          next_inputs = inputs(next, kWidth, 0);
          next_codes = codes(next, 0, 0);
        }
        wgmma_wait<0>();
        if (tile + 1 == kUsedTiles) ring_.hand_back(stage.number);
        pin<kTileSums>(part);
#pragma unroll
        for (int i = 0; i < kTileSums; ++i) {
          totals[tile][i] = fmaf(part[i], scales[i / 32 * 4 + i / 2 % 4], totals[tile][i]);
        }
      }
    }
  }

  Block block_;
  Ring& ring_;
  int group_;
  int stages_;
  int stage_bytes_ = 0;
  // Offsets in a stage.
  int inputs_;
  int codes_;
  int scales_;
  LaneOffsets own_;
};

}  // namespace sprat::cuda
