#pragma once

// The mma.sync kernel: few tokens on Hopper, and every token count on other GPUs.
//
// K is split among the teams of one block, so no block waits for another. With few tokens a team is
// one warp, which needs no barrier until the final sum. The first stages' weights are requested
// while the previous kernel is still running.

#include "cuda/device/epilogue.cuh"
#include "cuda/device/tile_reader.cuh"
#include "cuda/kernel_table.h"

namespace sprat::cuda {

/// One warp's work. The block's dimensions are (lane, warp in team, team).
template <int kFormatIndex, Operand kOperand, int kWarpTiles, int kTokens>
class MmaWarp {
  static constexpr int kGroups = kTokens / kGroupTokens;
  static constexpr Scaling kScaling = kGroups <= 2 ? Scaling::Sums : Scaling::Weights;
  using Reader = TileReader<kFormatIndex, kOperand, kScaling>;
  static constexpr bool kScalesSums = Reader::kHasScales && kScaling == Scaling::Sums;
  static constexpr int kChunkBytes = Reader::kSteps * kStepBytes;
  static constexpr int kChunkPieces = kChunkBytes / kPieceBytes;
  static constexpr int kPitch = MmaSchedule::input_pitch(kFormats[kFormatIndex], kOperand);

  static constexpr int kWarpCodeBytes = kWarpTiles * Reader::kCodeBytes;

  /// Stages requested before the wait. More would delay the first inputs, which queue behind them.
  static constexpr int kEarlyStages = 2;

  static_assert(kPanelTiles % kWarpTiles == 0, "a warp's tiles must be adjacent in one panel");
  static_assert(2 * (kTokens * kPitch + kWarpTiles * 2 * Reader::kCodeBytes) <=
                    kPortableSharedBytes,
                "two stages of the smallest block must fit on every GPU");

 public:
  SPRAT_DEVICE MmaWarp(const Product& product, const MmaSchedule& schedule, std::byte* shared)
      : product_(product), schedule_(schedule), shared_(shared) {
    const unsigned band_mask = (1U << schedule.band_shift) - 1;
    block_tile_ = (blockIdx.x >> schedule.band_shift) * schedule.team_warps * kWarpTiles;
    first_token_ = (blockIdx.y << schedule.band_shift | (blockIdx.x & band_mask)) * kTokens;
    tokens_ = min(kTokens, product.inputs.tokens - first_token_);
    ring_ = shared + threadIdx.z * schedule.ring_bytes;
    weights_offset_ =
        schedule.input_bytes + threadIdx.y * kWarpTiles * product.weights.layout.bytes;
  }

  SPRAT_DEVICE void run() {
    if (tokens_ <= 0) return wait_for_previous_kernel();  // In the last band.
    const int teams = schedule_.teams;
    const int lap_chunks = schedule_.stages * teams;
    const int own_chunks = product_.weights.chunks - static_cast<int>(threadIdx.z);
    WeightCopier weights(*this);
    const int early_chunks = min(min(own_chunks, lap_chunks), kEarlyStages * teams);
#pragma unroll 1
    for (int i = 0, stage = 0; i < early_chunks; i += teams, stage += schedule_.stage_bytes) {
      weights.copy_next(stage);
    }
    copy_row_terms();
    InputCopier inputs(*this);
    wait_for_previous_kernel();
    release_next_kernel();
#pragma unroll 1
    for (int i = 0, stage = 0; i < lap_chunks; i += teams, stage += schedule_.stage_bytes) {
      if (i < own_chunks) {
        inputs.copy_next(stage);
        if (i >= early_chunks) weights.copy_next(stage);
      }
      commit_stage();
    }
    // Every team makes as many rounds as the first, since teams of several warps share a barrier.
    int stage = 0;
#pragma unroll 1
    for (int done = 0; done < product_.weights.chunks; done += teams) {
      wait_for_copies<MmaSchedule::kMostStages - 1>();
      sync_team();
      if (done < own_chunks) multiply(ring_ + stage);
      if (done + lap_chunks < product_.weights.chunks) {
        sync_team();
        if (done + lap_chunks < own_chunks) {
          weights.copy_next(stage);
          inputs.copy_next(stage);
        }
      }
      commit_stage();
      stage += schedule_.stage_bytes;
      if (stage == schedule_.ring_bytes) stage = 0;
    }
    store();
  }

 private:
  /// Copies the warp's tiles of one chunk after another, each into the stage at a given offset.
  class WeightCopier {
   public:
    SPRAT_DEVICE explicit WeightCopier(const MmaWarp& warp) {
      const Weights& weights = warp.product_.weights;
      const unsigned share_bytes = kPanelTiles * weights.layout.bytes;
      const unsigned panel = warp.first_tile() / kPanelTiles;
      const unsigned tile = warp.first_tile() % kPanelTiles;
      const unsigned piece = threadIdx.x * kPieceBytes;
      from_ = weights.tiles + (uint64_t{panel} * weights.chunks + threadIdx.z) * share_bytes +
              (tile * Reader::kCodeBytes + piece);
      to_ = shared_address(warp.ring_) + warp.weights_offset_ + piece;
      stride_ = warp.schedule_.teams * share_bytes;
      to_factors_ = (kPanelTiles - tile) * Reader::kCodeBytes + tile * weights.layout.factor_bytes;
      factors_left_ = kWarpTiles * weights.layout.factor_bytes - piece;
    }

    SPRAT_DEVICE void copy_next(int stage) {
      constexpr int kPassBytes = kWarpLanes * kPieceBytes;
      constexpr int kRuns = Reader::kHasScales ? Reader::kSteps / Reader::kRunSteps : 0;
      constexpr int kMostFactorBytes = kWarpTiles * kRuns * kTileRows * (sizeof(float) + 1);
      const uint32_t to = to_ + stage;
#pragma unroll
      for (int at = 0; at < kWarpCodeBytes; at += kPassBytes) copy_async(to + at, from_ + at);
#pragma unroll
      for (int at = 0; at < kMostFactorBytes; at += kPassBytes) {
        if (at < factors_left_) copy_async(to + kWarpCodeBytes + at, from_ + to_factors_ + at);
      }
      from_ += stride_;
    }

   private:
    const std::byte* from_;
    uint32_t to_;
    unsigned stride_;
    unsigned to_factors_;
    int factors_left_;
  };

  /// The same for the team's inputs. A thread always copies the same piece of a chunk.
  class InputCopier {
   public:
    SPRAT_DEVICE explicit InputCopier(const MmaWarp& warp) : warp_(warp) {
      const Inputs& inputs = warp.product_.inputs;
      const unsigned token = (threadIdx.y * kWarpLanes + threadIdx.x) / kChunkPieces;
      const unsigned piece = threadIdx.x % kChunkPieces * kPieceBytes;
      tokens_left_ = warp.tokens_ - token;
      row_ = inputs.data + (warp.first_token_ + token) * inputs.stride_bytes;
      column_ = threadIdx.z * kChunkBytes + piece;
      to_ = shared_address(warp.ring_) + token * kPitch + piece;
    }

    SPRAT_DEVICE void copy_next(int stage) {
      const Inputs& inputs = warp_.product_.inputs;
      const int pass_tokens = warp_.schedule_.team_warps * (kWarpLanes / kChunkPieces);
      const bool is_inside = column_ < inputs.row_bytes;
      const std::byte* from = row_ + (is_inside ? column_ : 0);
      uint32_t to = to_ + stage;
      if (tokens_left_ > 0) copy_async_or_zero(to, from, is_inside);
#pragma unroll 1
      for (int token = pass_tokens; token < tokens_left_; token += pass_tokens) {
        from += pass_tokens * inputs.stride_bytes;
        to += pass_tokens * kPitch;
        copy_async_or_zero(to, from, is_inside);
      }
      column_ += warp_.schedule_.teams * kChunkBytes;
    }

   private:
    const MmaWarp& warp_;
    const std::byte* row_;
    uint32_t to_;
    unsigned column_;
    int tokens_left_;
  };

  SPRAT_DEVICE void sync_team() const {
    if (schedule_.team_warps == 1) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }

  /// A shorter ring pads its commits with empty ones, so the count to wait for is a constant.
  SPRAT_DEVICE void commit_stage() const {
    static_assert(MmaSchedule::kMostStages == 4);
    commit_copies();
    if (schedule_.stages == 4) return;
    commit_copies();
    if (schedule_.stages == 2) return;
    commit_copies();
    commit_copies();
  }

  /// A warp past the last panel repeats the last tiles, and stores nothing.
  SPRAT_DEVICE unsigned first_tile() const {
    return min(block_tile_ + threadIdx.y * kWarpTiles,
               product_.weights.panels * kPanelTiles - kWarpTiles);
  }

  SPRAT_DEVICE RowTerms* row_terms() const {
    return reinterpret_cast<RowTerms*>(shared_ + schedule_.row_terms_offset);
  }

  /// Fetched with the first weights, since a miss at the end would add its whole latency.
  SPRAT_DEVICE void copy_row_terms() const {
    constexpr int kPairs = kWarpTiles * kTileRowPairs;
    if (threadIdx.z != 0 || threadIdx.x >= kPairs) return;
    copy_async(shared_address(row_terms() + threadIdx.y * kPairs + threadIdx.x),
               product_.weights.row_terms + first_tile() * kTileRowPairs + threadIdx.x);
  }

  SPRAT_DEVICE void multiply(const std::byte* stage) {
    const TileLayout& layout = product_.weights.layout;
    const std::byte* tiles = stage + weights_offset_;
    const uint32_t input_rows = shared_address(stage) + threadIdx.x / 8 * kPieceBytes;
    Reader readers[kWarpTiles];
    Sum<kOperand> run_sums[kWarpTiles][kGroups][4] = {};
    uint32_t inputs[kGroups][4];  // Two steps.
#pragma unroll
    for (int step = 0; step < Reader::kSteps; ++step) {
#pragma unroll
      for (int group = 0; group < kGroups && step % 2 == 0; ++group) {
        // Places past the last token repeat it, so they need no shared memory.
        const int token = min(group * kGroupTokens + threadIdx.x % 8, tokens_ - 1);
        load_matrices(input_rows + token * kPitch + step * kStepBytes, inputs[group]);
      }
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        const Fragment weights =
            readers[tile].read({tiles + tile * Reader::kCodeBytes,
                                tiles + kWarpCodeBytes + tile * layout.factor_bytes},
                               layout, threadIdx.x, step);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          auto& sums = kScalesSums ? run_sums[tile][group] : sums_[tile][group];
          mma<kOperand>(sums, weights, &inputs[group][step % 2 * 2]);
          if constexpr (kScalesSums) {
            if ((step + 1) % Reader::kRunSteps == 0)
              end_run(readers[tile], sums, sums_[tile][group]);
          }
        }
      }
    }
  }

  static SPRAT_DEVICE void end_run(const Reader& reader, float (&run)[4], float (&total)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      total[i] = fmaf(run[i], reader.sum_scale(i / 2), total[i]);
      run[i] = 0;
    }
  }

  /// The teams' sums meet in shared memory, [team][tile][group][lane], over the finished rings.
  SPRAT_DEVICE void store() const {
    constexpr int kWarpBlocks = kWarpTiles * kGroups;
    const unsigned team_blocks = schedule_.team_warps * kWarpBlocks;
    const unsigned warp = threadIdx.z * schedule_.team_warps + threadIdx.y;
    auto* partial = reinterpret_cast<float4*>(shared_) + threadIdx.x;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWarpBlocks; ++i) {
      partial[(warp * kWarpBlocks + i) * kWarpLanes] = sum_block(sums_[i / kGroups][i % kGroups]);
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned i = warp; i < team_blocks; i += schedule_.teams * schedule_.team_warps) {
      const unsigned pair = i / kGroups * kTileRowPairs + threadIdx.x / 4;
      const RowTerms terms = row_terms()[pair];
      float4 total[] = {
          add_partial_sums(partial + i * kWarpLanes, schedule_.teams, team_blocks * kWarpLanes)};
      store_blocks(product_, terms, block_tile_ * kTileRows + 2 * pair,
                   first_token_ + i % kGroups * kGroupTokens + threadIdx.x % 4 * 2, total);
    }
  }

  const Product& product_;
  const MmaSchedule& schedule_;
  std::byte* shared_;
  std::byte* ring_;
  unsigned weights_offset_;  ///< Of the warp's tiles in a stage.
  unsigned block_tile_;
  int first_token_;
  int tokens_;
  Sum<kOperand> sums_[kWarpTiles][kGroups][4] = {};
};

template <int kFormatIndex, Operand kOperand, int kWarpTiles, int kTokens>
__global__ void __maxnreg__(MmaSchedule::most_registers(kWarpTiles, kTokens))
    mma_kernel(const __grid_constant__ Product product,
               const __grid_constant__ MmaSchedule schedule) {
  extern __shared__ __align__(16) std::byte mma_shared[];
  MmaWarp<kFormatIndex, kOperand, kWarpTiles, kTokens>(product, schedule, mma_shared).run();
}

template <int kFormatIndex, Operand kOperand, int kWarpTiles, int kTokens>
Kernel mma_entry() {
  return {Family::Mma, kOperand, kWarpTiles, kTokens,
          reinterpret_cast<const void*>(mma_kernel<kFormatIndex, kOperand, kWarpTiles, kTokens>)};
}

template <int kFormatIndex, Operand kOperand>
void add_mma_kernels(std::vector<Kernel>& kernels) {
  if constexpr (kFormats[kFormatIndex].decodes_to(kOperand)) {
    kernels.insert(
        kernels.end(),
        {mma_entry<kFormatIndex, kOperand, 1, 8>(), mma_entry<kFormatIndex, kOperand, 2, 8>(),
         mma_entry<kFormatIndex, kOperand, 1, 16>(), mma_entry<kFormatIndex, kOperand, 2, 16>(),
         mma_entry<kFormatIndex, kOperand, 2, 32>(), mma_entry<kFormatIndex, kOperand, 2, 64>()});
  }
}

template <int kFormatIndex>
std::vector<Kernel> mma_kernels() {
  std::vector<Kernel> kernels;
  add_mma_kernels<kFormatIndex, Operand::BF16>(kernels);
  add_mma_kernels<kFormatIndex, Operand::F16>(kernels);
  add_mma_kernels<kFormatIndex, Operand::Int8>(kernels);
  return kernels;
}

}  // namespace sprat::cuda
