#pragma once

// The wgmma kernel: all but the fewest tokens on Hopper.
//
// One warpgroup moves data and two multiply. Blocks are persistent, and each task takes only as
// many tokens as it has. When the output has too few tasks to fill the GPU, a cluster splits K
// instead and sums through distributed shared memory, in a fixed order. When it has plenty, pairs
// of blocks share their inputs.

#include "cuda/device/wgmma_consumer.cuh"
#include "cuda/device/wgmma_producer.cuh"

namespace sprat::cuda {

template <int kWarpTiles, int kTokens>
constexpr int kLaunchRegisters = WgmmaSchedule::registers({kWarpTiles, 0, kTokens});

template <int kFormatIndex, Operand kOperand, int kWarpTiles, int kTokens, bool kIsTransposed>
__global__ void __maxnreg__((kLaunchRegisters<kWarpTiles, kTokens>))
    wgmma_kernel(const __grid_constant__ Product product,
                 const __grid_constant__ WgmmaSchedule schedule,
                 const __grid_constant__ InputMaps maps) {
  constexpr BlockTile kTile{kWarpTiles, WgmmaSchedule::kConsumerWarps, kTokens, kIsTransposed};
  constexpr int kRegisters = kLaunchRegisters<kWarpTiles, kTokens>;
  using Block = WgmmaBlock<kFormatIndex, kOperand, kTile>;
  // A consumer that both decodes and promotes needs every register that it can get.
  constexpr bool kNeedsAll = kRegisters == 168 && Block::kPromotes && !Block::kCodesAreOperands;
  constexpr int kProducerRegisters = kNeedsAll ? 40 : (kRegisters == 168 ? 56 : 48);
  extern __shared__ __align__(kSlotAlignment) std::byte wgmma_shared[];
  Ring ring(wgmma_shared, schedule.ring_bytes);
  const int spare_warp = uniform(threadIdx.x / kWarpLanes) - WgmmaSchedule::kConsumerWarps;
  if (spare_warp < 0) {
    ring.initialize(spare_warp + WgmmaSchedule::kConsumerWarps,
                    schedule.stores_directly ? 1 : kPanelTiles, schedule.is_paired);
  } else if (is_elected()) {
    if (spare_warp == 0 && !product.groups.reads_tokens) prefetch_tensor_map(&maps.boxes);
    if (spare_warp == 1) ring.expect_terms();
    if (spare_warp == 3) {
      fetch_arguments(product);
      fetch_arguments(schedule);
    }
    if (spare_warp == 2 && schedule.splits > 1)
      ring.expect_sums(WgmmaConsumer<Block>::incoming_bytes(schedule));
  }
  __syncthreads();
  const Block block{product, schedule};
  if (schedule.splits > 1) block.greet_cluster();
  if (schedule.is_paired) {  // Each block needs the other's barriers from the start.
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();
  }
  if (spare_warp < 0) {
    take_registers<(3 * kRegisters - kProducerRegisters) / 2>();
    WgmmaConsumer<Block>(block, ring).run();
  } else {
    give_up_registers<kProducerRegisters>();
    WgmmaProducer<Block>(block, ring, maps).run();
  }
}

template <int kFormatIndex, Operand kOperand, int kWarpTiles, int kTokens,
          bool kIsTransposed = false>
Kernel wgmma_entry() {
  return {Family::Wgmma,
          kOperand,
          {kWarpTiles, WgmmaSchedule::kConsumerWarps, kTokens, kIsTransposed},
          reinterpret_cast<const void*>(
              wgmma_kernel<kFormatIndex, kOperand, kWarpTiles, kTokens, kIsTransposed>)};
}

template <int kFormatIndex, Operand kOperand>
void add_wgmma_kernels(std::vector<Kernel>& kernels) {
  constexpr Format kFormat = kFormats[kFormatIndex];
  if constexpr (kFormat.decodes_to(kOperand)) {
    kernels.push_back(wgmma_entry<kFormatIndex, kOperand, 1, 64>());
    kernels.push_back(wgmma_entry<kFormatIndex, kOperand, 1, 256>());
    if constexpr (size_of(kOperand) == 1)
      kernels.push_back(wgmma_entry<kFormatIndex, kOperand, 1, 128>());
    // Twice the rows read the inputs half as often. They leave no registers for more factors.
    if constexpr (kFormat.is_lean || kFormat.reload_columns == 128) {
      kernels.push_back(wgmma_entry<kFormatIndex, kOperand, 2, 128>());
    }
    if constexpr (kFormat.code == Code::E4M3 && kOperand == Operand::E4M3) {
      kernels.push_back(wgmma_entry<kFormatIndex, kOperand, 1, 128, true>());
      kernels.push_back(wgmma_entry<kFormatIndex, kOperand, 1, 256, true>());
      kernels.push_back(wgmma_entry<kFormatIndex, kOperand, 2, 128, true>());
    }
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
