#pragma once

// The wgmma kernel: many tokens on Hopper.
//
// One thread feeds a ring of stages, with tensor copies for the inputs and bulk copies for the
// weights. Two warpgroups decode half a chunk into registers while the tensor cores multiply the
// half before it. Blocks are persistent; when the output has too few of them to fill the GPU, a
// cluster splits K instead and sums through distributed shared memory, in a fixed order.

#include <cuda.h>

#include "cuda/device/epilogue.cuh"
#include "cuda/device/ring.cuh"
#include "cuda/device/tile_reader.cuh"
#include "cuda/device/wgmma.cuh"
#include "cuda/kernel_table.h"

namespace sprat::cuda {

template <int kFormatIndex, Operand kOperand, int kWarpTiles, int kTokens>
class WgmmaBlock {
  /// Tensor cores keep too few bits of an E4M3 sum to carry it further than one chunk.
  static constexpr Scaling kScaling = kOperand == Operand::E4M3 ? Scaling::Sums : Scaling::Weights;
  using Reader = TileReader<kFormatIndex, kOperand, kScaling>;
  using Sums = Sum<kOperand>[kWarpTiles][kTokens / 2];
  /// Short instructions leave the tensor cores idle either way, so turns would only add barriers.
  using Turns = cuda::Turns<(kTokens >= 128)>;
  /// Registers hold one chunk's sums for only this many tokens beside the totals.
  static constexpr int kPartTokens = kTokens < 128 ? kTokens : 128;
  using PartSums = float[kPartTokens / 2];
  static constexpr int kGroups = kTokens / kGroupTokens;
  static constexpr int kPanels = WgmmaSchedule::kConsumerGroups * kWarpTiles;
  static constexpr int kBoxSteps = WgmmaSchedule::kBoxBytes / kStepBytes;
  static constexpr int kBoxes = Reader::kSteps / kBoxSteps;
  static constexpr int kBoxSize = WgmmaSchedule::kBoxBytes * kTokens;
  static constexpr int kConsumerThreads = WgmmaSchedule::kConsumerWarps * kWarpLanes;

 public:
  SPRAT_DEVICE WgmmaBlock(const Product& product, const WgmmaSchedule& schedule, std::byte* shared)
      : product_(product),
        schedule_(schedule),
        shared_(shared),
        ring_(shared + schedule.barriers_offset, schedule.stages),
        first_chunk_(split() * schedule.split_chunks),
        end_chunk_(min(first_chunk_ + schedule.split_chunks, product.weights.chunks)) {
    if (thread() < schedule.stages) ring_.initialize(thread(), WgmmaSchedule::kConsumerWarps);
    __syncthreads();
    if (thread() == 0 && schedule.splits > 1) expect_sums();
  }

  static SPRAT_DEVICE int thread() { return static_cast<int>(threadIdx.x); }
  static SPRAT_DEVICE bool is_consumer() { return thread() < kConsumerThreads; }

  SPRAT_DEVICE void produce(const CUtensorMap& input_map) {
    if (thread() != kConsumerThreads) return;
    prefetch_tensor_map(&input_map);
    // In a linear layer the first lap's weights are requested while the previous kernel still runs.
    int early_chunks = is_grouped() ? 0 : min(schedule_.stages, end_chunk_ - first_chunk_);
#pragma unroll 1
    for (int i = 0; i < early_chunks; ++i)
      copy_weights(linear_task(first_index()), first_chunk_ + i);
    wait_for_previous_kernel();
    int stage = 0;
    for_each_task([&](const Task& task) {
#pragma unroll 1
      for (int chunk = first_chunk_; chunk < end_chunk_; ++chunk) {
        if (chunk >= first_chunk_ + early_chunks) copy_weights(task, chunk);
        copy_inputs(input_map, task.first_token, chunk, stage);
        stage = stage + 1 == schedule_.stages ? 0 : stage + 1;
      }
      early_chunks = 0;
    });
  }

  SPRAT_DEVICE void consume() {
    wait_for_previous_kernel();
    release_next_kernel();
    const Turns turns(first_panel() / kWarpTiles);
    for_each_task([&](const Task& task) {
      const Weights& weights = product_.weights;
      const Corner corner{.row = (task.row_block * kPanels + first_panel()) * kPanelRows +
                                 panel_tile() * kTileRows + lane() / 4 * 2,
                          .token = task.first_token + lane() % 4 * 2,
                          .end_token = task.end_token};
      RowTerms terms[kWarpTiles];
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        const int row = min(corner.row + tile * kPanelRows, weights.rows - 1);
        terms[tile] = weights.row_terms_at(task.image_offset)[row / 2];
      }
      Sums sums = {};
      if constexpr (kScaling == Scaling::Sums) {
        multiply_and_promote(turns, sums);
      } else {
        multiply(turns, sums);
      }
      if (schedule_.splits == 1) {
        store(sums, terms, corner);
      } else {
        sum_across_cluster(sums, terms, corner);  // Such a block has only this task.
      }
    });
  }

 private:
  /// One block of the output.
  struct Task {
    int row_block;
    int first_token;
    int end_token;
    int64_t image_offset;
  };

  /// Where a lane's first sum goes.
  struct Corner {
    int row;
    int token;
    int end_token;
  };

  SPRAT_DEVICE bool is_grouped() const { return product_.groups.most != 0; }

  SPRAT_DEVICE Task linear_task(int index) const {
    const auto [row_block, token_block] = schedule_.order.at(index);
    return {row_block, token_block * kTokens, product_.inputs.tokens, 0};
  }

  /// With groups, all of one group's rows come before the next's. A group is read a task ahead.
  template <class Visitor>
  SPRAT_DEVICE void for_each_task(Visitor visit) const {
    const unsigned row_blocks = schedule_.order.row_blocks;
    const auto group_of = [&](int index) {
      const bool exists = is_grouped() && index < schedule_.order.count();
      return exists ? product_.groups.list[index / row_blocks] : Group{};
    };
    Group next = group_of(first_index());
#pragma unroll 1
    for (int index = first_index(); index < schedule_.order.count(); index += index_stride()) {
      Task task;
      if (is_grouped()) {
        if (next.slots == 0) return;
        task = {static_cast<int>(index % row_blocks), next.first_slot, next.first_slot + next.slots,
                product_.places.offset(next.expert)};
        next = group_of(index + index_stride());
      } else {
        task = linear_task(index);
      }
      if (task.image_offset >= 0) visit(task);
    }
  }

  static SPRAT_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWarpLanes); }
  /// The grid is (split, block), and a cluster is one row of it.
  static SPRAT_DEVICE int split() { return static_cast<int>(blockIdx.x); }
  static SPRAT_DEVICE int first_index() { return static_cast<int>(blockIdx.y); }
  static SPRAT_DEVICE int index_stride() { return static_cast<int>(gridDim.y); }

  /// This warp takes tile `panel_tile` of each of `kWarpTiles` panels, from `first_panel` on.
  static SPRAT_DEVICE int first_panel() {
    return thread() / (kPanelTiles * kWarpLanes) * kWarpTiles;
  }
  static SPRAT_DEVICE int panel_tile() { return thread() / kWarpLanes % kPanelTiles; }

  SPRAT_DEVICE int panel_bytes() const { return kPanelTiles * product_.weights.layout.bytes; }
  SPRAT_DEVICE bool has_chunk_scales() const {
    return kScaling == Scaling::Sums && product_.inputs.chunk_scales != nullptr;
  }

  SPRAT_DEVICE std::byte* inputs(int stage) const { return shared_ + stage * kBoxes * kBoxSize; }
  SPRAT_DEVICE std::byte* weights(int stage) const {
    return shared_ + schedule_.weights_offset + stage * kPanels * panel_bytes();
  }
  SPRAT_DEVICE float* chunk_scales(int stage) const {
    return reinterpret_cast<float*>(shared_ + schedule_.scales_offset) + stage * kTokens;
  }

  /// Claims the next stage, for the inputs too.
  SPRAT_DEVICE void copy_weights(const Task& task, int chunk) {
    const Weights& source = product_.weights;
    const uint32_t bytes = panel_bytes();
    ring_.begin_filling(kPanels * bytes + kBoxes * kBoxSize +
                        (has_chunk_scales() ? kTokens * sizeof(float) : 0));
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      // Past the last panel, that one is repeated and nothing is stored.
      const int64_t panel = min(task.row_block * kPanels + i, source.panels - 1);
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, weights(ring_.stage()) + i * bytes,
                         source.tiles + task.image_offset + (panel * source.chunks + chunk) * bytes,
                         bytes, ring_.filled(ring_.stage()));
    }
    ring_.advance();
  }

  SPRAT_DEVICE void copy_inputs(const CUtensorMap& map, int first_token, int chunk,
                                int stage) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int32_t corner[] = {(chunk * kBoxes + box) * WgmmaSchedule::kBoxBytes, first_token};
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                inputs(stage) + box * kBoxSize, &map, corner, ring_.filled(stage));
    }
    if (!has_chunk_scales()) return;
    const Inputs& source = product_.inputs;
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, chunk_scales(stage),
                       source.chunk_scales + chunk * source.padded_tokens + first_token,
                       uint32_t{kTokens * sizeof(float)}, ring_.filled(stage));
  }

  SPRAT_DEVICE Fragment decode(Reader& reader, int tile, int step) const {
    const TileLayout& layout = product_.weights.layout;
    const std::byte* panel = weights(ring_.stage()) + (first_panel() + tile) * panel_bytes();
    return reader.read(
        {panel + panel_tile() * Reader::kCodeBytes,
         panel + kPanelTiles * Reader::kCodeBytes + panel_tile() * layout.factor_bytes},
        layout, lane(), step);
  }

  SPRAT_DEVICE uint64_t step_inputs(int step, int first_token = 0) const {
    const int bytes = step / kBoxSteps * kBoxSize + first_token * WgmmaSchedule::kBoxBytes +
                      step % kBoxSteps * kStepBytes;
    return input_descriptor(shared_address(inputs(ring_.stage()))) + bytes / 16;
  }

  SPRAT_DEVICE void hand_back(int stage) const {
    if (lane() == 0) ring_.hand_back(stage);
  }

  SPRAT_DEVICE void multiply(Turns turns, Sums& sums) {
    constexpr int kHalfSteps = Reader::kSteps / 2;
    Fragment fragments[2][kWarpTiles][kHalfSteps];
    int previous_stage = -1;
#pragma unroll 1
    for (int chunk = first_chunk_; chunk < end_chunk_; ++chunk) {
      Reader readers[kWarpTiles];
      ring_.wait_until_filled();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < kWarpTiles * kHalfSteps; ++i) {
          const int tile = i / kHalfSteps;
          fragments[half][tile][i % kHalfSteps] =
              decode(readers[tile], tile, half * kHalfSteps + i % kHalfSteps);
        }
#pragma unroll
        for (int i = 0; i < kWarpTiles * kHalfSteps; ++i) {
          pin(fragments[half][i / kHalfSteps][i % kHalfSteps].registers);
        }
        turns.begin();
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < kWarpTiles * kHalfSteps; ++i) {
          const int tile = i % kWarpTiles;
          wgmma<kOperand>(sums[tile], fragments[half][tile][i / kWarpTiles],
                          step_inputs(half * kHalfSteps + i / kWarpTiles), true);
        }
        wgmma_commit();
        turns.end();
        wgmma_wait<1>();  // Frees the other half's fragments, and with them the previous stage.
        if (half == 0 && previous_stage >= 0) hand_back(previous_stage);
      }
      previous_stage = ring_.stage();
      ring_.advance();
    }
    wgmma_wait<0>();
    hand_back(previous_stage);
#pragma unroll
    for (auto& tile_sums : sums) pin(tile_sums);
  }

  /// While one warpgroup scales a part's sums into its totals, the other has the tensor cores.
  SPRAT_DEVICE void multiply_and_promote(Turns turns, Sums& totals) {
    PartSums sums = {};
#pragma unroll 1
    for (int chunk = first_chunk_; chunk < end_chunk_; ++chunk) {
      ring_.wait_until_filled();
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        Reader reader;
        Fragment fragments[Reader::kSteps];
#pragma unroll
        for (int step = 0; step < Reader::kSteps; ++step)
          fragments[step] = decode(reader, tile, step);
#pragma unroll
        for (Fragment& fragment : fragments) pin(fragment.registers);
#pragma unroll
        for (int token = 0; token < kTokens; token += kPartTokens) {
          pin(sums);
          turns.begin();
          wgmma_fence();
#pragma unroll
          for (int step = 0; step < Reader::kSteps; ++step) {
            wgmma<kOperand>(sums, fragments[step], step_inputs(step, token), step != 0);
          }
          wgmma_commit();
          turns.end();
          wgmma_wait<0>();
          pin(sums);
          promote(reader, sums, token, &totals[tile][token / 2]);
        }
      }
      __syncwarp();  // Every lane has read its input scales.
      hand_back(ring_.stage());
      ring_.advance();
    }
  }

  SPRAT_DEVICE void promote(const Reader& reader, const PartSums& sums, int first_token,
                            float* totals) const {
    const float row_scales[] = {reader.sum_scale(0), reader.sum_scale(1)};
    if (!has_chunk_scales()) {
#pragma unroll
      for (int i = 0; i < kPartTokens / 2; ++i)
        totals[i] = fmaf(sums[i], row_scales[i / 2 % 2], totals[i]);
      return;
    }
    const auto* scales =
        reinterpret_cast<const float2*>(chunk_scales(ring_.stage()) + first_token) + lane() % 4;
    const auto add_scaled = [&](float first_row, float second_row) {
#pragma unroll
      for (int i = 0; i < kPartTokens / 2; ++i) {
        const float2 token_scales = scales[i / 4 * kGroupTokens / 2];
        const float row_scale = i / 2 % 2 == 0 ? first_row : second_row;
        totals[i] =
            fmaf(sums[i], row_scale * (i % 2 == 0 ? token_scales.x : token_scales.y), totals[i]);
      }
    };
    // Rows of one block share their scale, which halves the products of scales.
    if (__all_sync(~0U, row_scales[0] == row_scales[1])) {
      add_scaled(row_scales[0], row_scales[0]);
    } else {
      add_scaled(row_scales[0], row_scales[1]);
    }
  }

  SPRAT_DEVICE void store(const Sums& sums, const RowTerms (&terms)[kWarpTiles],
                          Corner corner) const {
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      float4 blocks[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        blocks[group] = sum_block(&sums[tile][4 * group]);
      const int row = corner.row + tile * kPanelRows;
      if (product_.activates) {
        store_activated(product_, {Activation::Kind::Silu, product_.activation.limit}, terms[tile],
                        row, corner.token, corner.end_token, blocks);
      } else {
        store_blocks(product_, terms[tile], row, corner.token, corner.end_token, blocks);
      }
    }
  }

  /// Token group g is summed by block g % splits, which receives every block's share over its own
  /// finished ring, as [g / splits][sender][tile][thread].
  SPRAT_DEVICE void sum_across_cluster(const Sums& sums, const RowTerms (&terms)[kWarpTiles],
                                       Corner corner) const {
    constexpr int kSlot = kWarpTiles * kConsumerThreads;
    const int splits = schedule_.splits;
    auto* partial = reinterpret_cast<float4*>(shared_) + thread();
    // Every ring is finished. Producers have left, so they do not count.
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();
#pragma unroll
    for (int group = 0, owner = 0; group < kGroups; ++group) {
      float4* slot = partial + (group - owner + split()) * kSlot;
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        const float4 block = sum_block(&sums[tile][4 * group]);
        if (owner == split()) {
          slot[tile * kConsumerThreads] = block;
        } else {
          send_to_block(owner, slot + tile * kConsumerThreads, block, sums_barrier());
        }
      }
      owner = owner + 1 == splits ? 0 : owner + 1;
    }
    wait_for_phase(sums_barrier(), 0);
#pragma unroll 1
    for (int group = split(); group < kGroups; group += splits, partial += splits * kSlot) {
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        float4 total[] = {add_partial_sums(partial + tile * kConsumerThreads, splits, kSlot)};
        store_blocks(product_, terms[tile], corner.row + tile * kPanelRows,
                     corner.token + group * kGroupTokens, corner.end_token, total);
      }
    }
  }

  /// Completes when the other blocks' sums have arrived. It follows the ring's barriers.
  SPRAT_DEVICE uint64_t* sums_barrier() const { return ring_.filled(schedule_.stages); }

  SPRAT_DEVICE void expect_sums() const {
    const int groups = ceil_div(kGroups - split(), schedule_.splits);
    ptx::mbarrier_init(sums_barrier(), 1);
    expect_bytes(sums_barrier(), (schedule_.splits - 1) * groups * kWarpTiles *
                                     WgmmaSchedule::kConsumerWarps * kSumBlockBytes);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }

  const Product& product_;
  const WgmmaSchedule& schedule_;
  std::byte* shared_;
  Ring ring_;
  int first_chunk_;
  int end_chunk_;
};

template <int kFormatIndex, Operand kOperand, int kWarpTiles, int kTokens>
__global__ void __launch_bounds__(WgmmaSchedule::kThreads,
                                  WgmmaSchedule::blocks_per_multiprocessor(kWarpTiles, kTokens,
                                                                           kOperand))
    wgmma_kernel(const __grid_constant__ Product product,
                 const __grid_constant__ WgmmaSchedule schedule,
                 const __grid_constant__ CUtensorMap input_map) {
  constexpr bool kIsAlone =
      WgmmaSchedule::blocks_per_multiprocessor(kWarpTiles, kTokens, kOperand) == 1;
  extern __shared__ __align__(1024) std::byte wgmma_shared[];  // As the swizzle needs.
  WgmmaBlock<kFormatIndex, kOperand, kWarpTiles, kTokens> block(product, schedule, wgmma_shared);
  if (block.is_consumer()) {
    take_registers<kIsAlone ? 232 : 104>();
    block.consume();
  } else {
    give_up_registers<kIsAlone ? 40 : 32>();
    block.produce(input_map);
  }
}

template <int kFormatIndex, Operand kOperand, int kWarpTiles, int... kTokens>
void add_wgmma_tiles(std::vector<Kernel>& kernels) {
  (kernels.push_back(
       {Family::Wgmma,
        kOperand,
        {kWarpTiles, WgmmaSchedule::kConsumerWarps, kTokens},
        reinterpret_cast<const void*>(wgmma_kernel<kFormatIndex, kOperand, kWarpTiles, kTokens>)}),
   ...);
}

template <int kFormatIndex, Operand kOperand>
void add_wgmma_kernels(std::vector<Kernel>& kernels) {
  if constexpr (kFormats[kFormatIndex].decodes_to(kOperand)) {
    add_wgmma_tiles<kFormatIndex, kOperand, 1, 32, 64, 128, 256>(kernels);
    // Twice the rows read fewer bytes for each product, but decode as much.
    if constexpr (size_of(kOperand) == 1) add_wgmma_tiles<kFormatIndex, kOperand, 2, 128>(kernels);
  }
}

template <int kFormatIndex>
std::vector<Kernel> wgmma_kernels() {
  std::vector<Kernel> kernels;
  add_wgmma_kernels<kFormatIndex, Operand::BF16>(kernels);
  add_wgmma_kernels<kFormatIndex, Operand::F16>(kernels);
  add_wgmma_kernels<kFormatIndex, Operand::Int8>(kernels);
  add_wgmma_kernels<kFormatIndex, Operand::E4M3>(kernels);
  return kernels;
}

}  // namespace sprat::cuda
