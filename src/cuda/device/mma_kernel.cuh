#pragma once

// The mma.sync kernel: few tokens on Hopper, and every token count on other GPUs.
//
// The teams of one block take turns at the chunks, so no block waits for another. With few tokens a
// team is one warp, which needs no barrier until the final sum, and many resident warps hide the
// latency of memory. Such a block lives for only a few chunks, so every instruction outside the
// products counts: whatever can be is fixed at compile time or worked out by the host.

#include <utility>

#include "cuda/device/epilogue.cuh"
#include "cuda/device/route_weight.cuh"
#include "cuda/device/tile_reader.cuh"
#include "cuda/kernel_table.h"

namespace sprat::cuda {

/// One warp's work. The block's dimensions are (thread in team, split of K, route).
template <int kFormatIndex, Operand kOperand, BlockTile kTile, Duty kDuty>
class MmaWarp {
  static constexpr bool kIsGrouped = kDuty != Duty::Linear;
  static constexpr bool kSumsRoutes = kDuty == Duty::Tokens;
  static constexpr int kWarpTiles = kTile.warp_tiles;
  static constexpr int kTeamWarps = kTile.row_warps;
  static constexpr int kGroups = kTile.tokens / kGroupTokens;
  static constexpr Scaling kScaling =
      kGroups <= 2 && !kFormats[kFormatIndex].has_fixed_scales() ? Scaling::Sums : Scaling::Weights;
  using Reader = TileReader<kFormatIndex, kOperand, kScaling>;
  static constexpr bool kScalesSums = Reader::kHasScales && kScaling == Scaling::Sums;
  /// Wide tiles are bound by their products, and save a barrier by keeping one stage in flight.
  static constexpr bool kSyncsOnce = kTile.tokens >= (kIsGrouped ? 64 : 32);
  static constexpr int kChunkBytes = Reader::kSteps * kStepBytes;
  static constexpr int kChunkPieces = kChunkBytes / kPieceBytes;
  static constexpr int kPitch = MmaSchedule::input_pitch(kFormats[kFormatIndex], kOperand);
  static constexpr int kWarpCodeBytes = kWarpTiles * Reader::kCodeBytes;
  static constexpr int kMostFactorBytes =
      Reader::kHasScales
          ? kWarpTiles * Reader::kSteps / Reader::kRunSteps * kTileRows * (sizeof(float) + 1)
          : 0;

  static_assert(kPanelTiles % kWarpTiles == 0, "a warp's tiles must be adjacent in one panel");
  static_assert(MmaSchedule::kStages * (kTile.tokens * kPitch +
                                        kTeamWarps * (kWarpCodeBytes + kMostFactorBytes)) +
                        kTile.rows() / 2 * sizeof(RowTerms) <=
                    kPortableSharedBytes,
                "a block of one team must fit on every GPU");

 public:
  SPRAT_DEVICE MmaWarp(const Product& product, const MmaSchedule& schedule, std::byte* shared)
      : product_(product), schedule_(schedule), shared_(shared) {
    unsigned row_block = blockIdx.x;
    if constexpr (kIsGrouped) {
      fetch_arguments(product);
      wait_for_previous_kernel();  // The routes decide which weights to read.
      release_next_kernel();
      const Routes& routes = product.groups.routes;
      const Group group =
          kSumsRoutes ? routes.group(blockIdx.y, choice()) : product.groups.at(blockIdx.y);
      if constexpr (kSumsRoutes) route_weight_ = route_weight(routes, blockIdx.y, choice());
      first_token_ = group.first_slot;
      only_token_ = group.token;
      image_offset_ = group.slots == 0 ? -1 : product.places.offset(group.expert);
      tokens_ = image_offset_ < 0 ? 0 : group.slots;
    } else {
      if constexpr (kTeamWarps > 1) {
        row_block >>= schedule.band_shift;
        const unsigned in_band = blockIdx.x - (row_block << schedule.band_shift);
        first_token_ = ((blockIdx.y << schedule.band_shift) + in_band) * kTile.tokens;
      }
      tokens_ = min(kTile.tokens, product.inputs.tokens - first_token_);
    }
    block_tile_ = row_block * kTeamWarps * kWarpTiles;
  }

  SPRAT_DEVICE void run() {
    if constexpr (kSumsRoutes) {
      if (tokens_ > 0) multiply_chunks();
      store_routes();
    } else {
      if ((kIsGrouped || kTeamWarps > 1) && tokens_ <= 0) return wait_for_previous_kernel();
      multiply_chunks();
      store();
    }
  }

 private:
  SPRAT_DEVICE void multiply_chunks() {
    const std::byte* stage = shared_ + team() * MmaSchedule::kStages * schedule_.stage_bytes;
    int to_other_stage = schedule_.stage_bytes;
    // Only one chunk is requested before the wait: more would delay the inputs, which queue behind.
    WeightCopier weights(*this);
    weights.copy_next(stage);
    if (split() == 0) copy_row_terms();
    InputCopier inputs(*this);
    if constexpr (!kIsGrouped) {
      wait_for_previous_kernel();
      release_next_kernel();
    }
    inputs.copy_next(stage);
    commit_copies();
#pragma unroll 1
    for (int left = product_.weights.chunks - split(); left > 0; left -= splits()) {
      if constexpr (kSyncsOnce) {
        wait_for_copies<0>();
        sync_team();
      }
      if (left > splits()) {
        weights.copy_next(stage + to_other_stage);
        inputs.copy_next(stage + to_other_stage);
      }
      commit_copies();
      if constexpr (!kSyncsOnce) {
        wait_for_copies<1>();
        sync_team();
      }
      multiply(stage);
      if constexpr (!kSyncsOnce) sync_team();
      stage += to_other_stage;
      to_other_stage = -to_other_stage;
    }
  }

  /// Copies the warp's tiles of one chunk after another: their codes, then their factors.
  class WeightCopier {
   public:
    SPRAT_DEVICE explicit WeightCopier(const MmaWarp& warp) : warp_(warp) {
      const Weights& weights = warp.product_.weights;
      const unsigned tile = warp.first_tile() % kPanelTiles;
      const unsigned share = warp.first_tile() / kPanelTiles * weights.chunks + split();
      from_ = weights.tiles + warp.image_offset_ +
              (uint64_t{share} * warp.schedule_.share_bytes +
               (tile * Reader::kCodeBytes + lane() * kPieceBytes));
      to_factors_ = (kPanelTiles - tile) * Reader::kCodeBytes + tile * weights.layout.factor_bytes;
    }

    SPRAT_DEVICE void copy_next(const std::byte* stage) {
      constexpr int kPassBytes = kWarpLanes * kPieceBytes;
      const unsigned piece = lane() * kPieceBytes;
      const uint32_t to = shared_address(warp_.tiles_in(stage)) + piece;
#pragma unroll
      for (int at = 0; at < kWarpCodeBytes; at += kPassBytes) copy_async(to + at, from_ + at);
#pragma unroll
      for (int at = 0; at < kMostFactorBytes; at += kPassBytes) {
        copy_async_if(at + piece < kWarpTiles * warp_.product_.weights.layout.factor_bytes,
                      to + kWarpCodeBytes + at, from_ + to_factors_ + at);
      }
      from_ += warp_.schedule_.round_bytes;
    }

   private:
    const MmaWarp& warp_;
    const std::byte* from_;
    unsigned to_factors_;
  };

  /// The same for the team's inputs. A thread always copies the same piece of a chunk.
  class InputCopier {
   public:
    SPRAT_DEVICE explicit InputCopier(const MmaWarp& warp) : warp_(warp) {
      const Inputs& inputs = warp.product_.inputs;
      column_ = split() * kChunkBytes + piece();
      from_ = inputs.data + column_;
      if constexpr (kIsGrouped) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass)
          rows_[pass] = warp.input_row(pass * kPassTokens + token());
      } else {
        from_ += (warp.first_token_ + token()) * inputs.stride_bytes;
      }
    }

    SPRAT_DEVICE void copy_next(const std::byte* stage) {
      const Inputs& inputs = warp_.product_.inputs;
      const uint32_t to =
          shared_address(stage) + warp_.schedule_.inputs_offset + token() * kPitch + piece();
      const std::byte* next = from_;
      const auto copy = [&](int first) {
        copy_input_async(
            first + token() < warp_.tokens_, column_ < inputs.row_bytes, to + first * kPitch,
            kIsGrouped ? from_ + rows_[first / kPassTokens] * inputs.stride_bytes : next);
        next += kPassTokens * inputs.stride_bytes;
        // Otherwise every pass's offset would take registers for the whole loop.
        if constexpr (kSyncsOnce) asm volatile("" : "+l"(next));
      };
      copy(0);
      if (kTile.tokens > kGroupTokens || warp_.tokens_ > kPassTokens) {
#pragma unroll
        for (int first = kPassTokens; first < kTile.tokens; first += kPassTokens) copy(first);
      }
      column_ += splits() * kChunkBytes;
      from_ += splits() * kChunkBytes;
    }

   private:
    static constexpr int kPassTokens = kTeamWarps * kWarpLanes / kChunkPieces;
    static constexpr int kPasses = kTile.tokens / kPassTokens;

    static SPRAT_DEVICE int token() { return static_cast<int>(threadIdx.x / kChunkPieces); }
    static SPRAT_DEVICE unsigned piece() { return threadIdx.x % kChunkPieces * kPieceBytes; }

    const MmaWarp& warp_;
    const std::byte* from_;
    unsigned column_;
    unsigned rows_[kPasses];
  };

  static SPRAT_DEVICE unsigned lane() {
    return kTeamWarps == 1 ? threadIdx.x : threadIdx.x % kWarpLanes;
  }
  static SPRAT_DEVICE unsigned warp() { return kTeamWarps == 1 ? 0 : threadIdx.x / kWarpLanes; }
  static SPRAT_DEVICE int split() { return static_cast<int>(threadIdx.y); }
  static SPRAT_DEVICE int splits() { return static_cast<int>(blockDim.y); }
  static SPRAT_DEVICE int choice() { return kSumsRoutes ? static_cast<int>(threadIdx.z) : 0; }
  static SPRAT_DEVICE int team() { return choice() * splits() + split(); }
  static SPRAT_DEVICE int teams() {
    return kSumsRoutes ? splits() * static_cast<int>(blockDim.z) : splits();
  }

  /// Teams do not wait for each other, so one multiplies while another starts its copies.
  static SPRAT_DEVICE void sync_team() {
    if constexpr (kTeamWarps == 1) {
      __syncwarp();
    } else {
      [&]<int... kTeam>(std::integer_sequence<int, kTeam...> /*teams*/) {
        (sync_threads<1 + kTeam, kTeamWarps * kWarpLanes>(split() == kTeam), ...);
      }(std::make_integer_sequence<int, MmaSchedule::most_teams(kTeamWarps)>{});
    }
  }

  /// Of a place among the block's tokens.
  SPRAT_DEVICE unsigned input_row(int place) const {
    const Groups& groups = product_.groups;
    if (!kIsGrouped || !groups.reads_tokens) return first_token_ + place;
    if (groups.list == nullptr || place >= tokens_) return only_token_;
    return groups.slot_tokens[first_token_ + place];
  }

  /// A warp past the last panel repeats the last tiles, and stores nothing.
  SPRAT_DEVICE unsigned first_tile() const {
    if constexpr (kTile.rows() <= kPanelRows) return block_tile_ + warp() * kWarpTiles;
    return min(block_tile_ + warp() * kWarpTiles,
               product_.weights.panels * kPanelTiles - kWarpTiles);
  }

  SPRAT_DEVICE const std::byte* tiles_in(const std::byte* stage) const {
    return stage + warp() * kWarpTiles * product_.weights.layout.bytes;
  }

  SPRAT_DEVICE RowTerms* row_terms() const {
    return reinterpret_cast<RowTerms*>(shared_ + schedule_.row_terms_offset) +
           choice() * kTile.rows() / 2;
  }

  /// Fetched with the first weights, since a miss at the end would add its whole latency.
  SPRAT_DEVICE void copy_row_terms() const {
    constexpr int kPairs = kWarpTiles * kTileRowPairs;
    copy_async_if(
        lane() < kPairs, shared_address(row_terms() + warp() * kPairs + lane()),
        product_.weights.row_terms_at(image_offset_) + (first_tile() * kTileRowPairs + lane()));
  }

  SPRAT_DEVICE void multiply(const std::byte* stage) {
    const TileLayout& layout = product_.weights.layout;
    const std::byte* codes = tiles_in(stage);
    const uint32_t input_rows =
        shared_address(stage) + schedule_.inputs_offset + lane() / 8 * kPieceBytes;
    Reader readers[kWarpTiles];
    Sum<kOperand> run_sums[kWarpTiles][kGroups][4] = {};
    uint32_t inputs[kGroups][4];  // Two steps.
#pragma unroll
    for (int step = 0; step < Reader::kSteps; ++step) {
#pragma unroll
      for (int group = 0; group < kGroups && step % 2 == 0; ++group) {
        // A team of one warp has room only for the real tokens, and repeats the last.
        const unsigned place = group * kGroupTokens + lane() % 8;
        const unsigned token = kTeamWarps == 1 ? min(place, tokens_ - 1) : place;
        load_matrices(input_rows + token * kPitch + step * kStepBytes, inputs[group]);
      }
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        const LaneOffsets own = Reader::locate(
            tile * Reader::kCodeBytes, kWarpCodeBytes + tile * layout.factor_bytes, layout, lane());
        const Fragment weights = readers[tile].read(codes, own, layout, step);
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
      total[i] = fmaf(run[i], i < 2 ? reader.sum_scales().x : reader.sum_scales().y, total[i]);
      run[i] = 0;
    }
  }

  /// The teams' sums meet in shared memory, [team][tile][group][lane], over the finished stages.
  SPRAT_DEVICE void store() const {
    constexpr int kWarpBlocks = kWarpTiles * kGroups;
    constexpr int kTeamBlocks = kTeamWarps * kWarpBlocks;
    const unsigned block_warp = team() * kTeamWarps + warp();
    auto* partial = reinterpret_cast<float4*>(shared_) + lane();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWarpBlocks; ++i) {
      partial[(block_warp * kWarpBlocks + i) * kWarpLanes] =
          sum_block(sums_[i / kGroups][i % kGroups]);
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned i = block_warp; i < kTeamBlocks; i += teams() * kTeamWarps) {
      const unsigned pair = i / kGroups * kTileRowPairs + lane() / 4;
      const int place = i % kGroups * kGroupTokens + lane() % 4 * 2;
      const RowTerms terms = row_terms()[pair];
      float4 block = add_partial_sums(partial + i * kWarpLanes, teams(), kTeamBlocks * kWarpLanes);
      if (const float* scales = product_.inputs.token_scales; scales != nullptr) {
        block = scale_tokens(block, scales[input_row(min(place, tokens_ - 1))],
                             scales[input_row(min(place + 1, tokens_ - 1))]);
      }
      block = apply_terms(block, terms, Reader::kResultScale);
      const Corner corner{static_cast<int>(block_tile_ * kTileRows + 2 * pair),
                          first_token_ + place, 1, first_token_ + tokens_};
      if (kIsGrouped && product_.activates) {
        store_activated(product_, corner, block);
      } else {
        store_blocks(product_, {corner}, {block});
      }
    }
  }

  /// Each team finishes its own share of its route's outputs, and they meet as [team][row].
  SPRAT_DEVICE void store_routes() const {
    constexpr int kPairs = kTile.rows() / 2;
    auto* partial = reinterpret_cast<float2*>(shared_);
    const float* token_scales = product_.inputs.token_scales;
    const float scale = tokens_ > 0 && token_scales != nullptr ? token_scales[first_token_] : 1;
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      const unsigned pair = tile * kTileRowPairs + lane() / 4;
      RowTerms terms = row_terms()[pair];
      if (split() != 0) terms.bias[0] = terms.bias[1] = 0;
      const float4 block = apply_terms(scale_tokens(sum_block(sums_[tile][0]), scale, scale), terms,
                                       Reader::kResultScale);
      if (lane() % 4 == 0) {
        partial[team() * kPairs + pair] =
            tokens_ > 0 ? float2{block.x * route_weight_, block.z * route_weight_} : float2{};
      }
    }
    __syncthreads();
    if (team() != 0) return;
    // Lanes that have the same pair take turns at the teams.
    float2 total{};
#pragma unroll 4
    for (unsigned i = lane(); i < teams() * kPairs; i += kWarpLanes)
      total = {total.x + partial[i].x, total.y + partial[i].y};
#pragma unroll
    for (int distance = kPairs; distance < kWarpLanes; distance *= 2) {
      total = {total.x + __shfl_xor_sync(~0U, total.x, distance),
               total.y + __shfl_xor_sync(~0U, total.y, distance)};
    }
    const auto token = static_cast<int>(blockIdx.y);
    store_blocks(product_,
                 {Corner{static_cast<int>(block_tile_ * kTileRows + 2 * lane()), token, 1,
                         lane() < kPairs ? token + 1 : 0}},
                 {float4{total.x, 0, total.y, 0}});
  }

  const Product& product_;
  const MmaSchedule& schedule_;
  std::byte* shared_;
  unsigned block_tile_;
  int first_token_ = 0;
  int tokens_;
  int only_token_ = 0;  ///< Of a route that is not sorted.
  float route_weight_ = 1;
  int64_t image_offset_ = 0;
  Sum<kOperand> sums_[kWarpTiles][kGroups][4] = {};
};

/// Left alone, the compiler spends registers that are worth more as resident warps.
constexpr int most_mma_registers(int warp_tiles, int tokens) {
  if (tokens == kGroupTokens) return 64;
  return warp_tiles == 1 ? 48 + tokens : 72 + 3 * tokens / 2;
}

template <int kFormatIndex, Operand kOperand, int kWarpTiles, int kRowWarps, int kTokens,
          Duty kDuty>
__global__ void __maxnreg__(most_mma_registers(kWarpTiles, kTokens))
    mma_kernel(const __grid_constant__ Product product,
               const __grid_constant__ MmaSchedule schedule) {
  constexpr BlockTile kTile{kWarpTiles, kRowWarps, kTokens};
  extern __shared__ __align__(16) std::byte mma_shared[];
  MmaWarp<kFormatIndex, kOperand, kTile, kDuty>(product, schedule, mma_shared).run();
}

template <int kFormatIndex, Operand kOperand, Duty kDuty, BlockTile... kTiles>
void add_mma_tiles(std::vector<Kernel>& kernels) {
  (kernels.push_back(
       {Family::Mma, kOperand, kTiles,
        reinterpret_cast<const void*>(mma_kernel<kFormatIndex, kOperand, kTiles.warp_tiles,
                                                 kTiles.row_warps, kTiles.tokens, kDuty>),
        kDuty}),
   ...);
}

template <int kFormatIndex, Operand kOperand>
void add_mma_kernels(std::vector<Kernel>& kernels) {
  using T = BlockTile;
  if constexpr (kFormats[kFormatIndex].decodes_to(kOperand)) {
    add_mma_tiles<kFormatIndex, kOperand, Duty::Linear, T{1, 1, 8}, T{1, 1, 16}, T{2, 1, 16},
                  T{2, 4, 16}, T{1, 2, 32}, T{2, 4, 32}, T{2, 4, 64}>(kernels);
    add_mma_tiles<kFormatIndex, kOperand, Duty::Groups, T{1, 1, 8}, T{2, 1, 8}, T{2, 4, 32},
                  T{2, 4, 64}>(kernels);
    if constexpr (size_of(kOperand) == 2)
      add_mma_tiles<kFormatIndex, kOperand, Duty::Tokens, T{1, 1, 8}, T{2, 1, 8}>(kernels);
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
