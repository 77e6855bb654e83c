#include "cuda/plan.h"

#include <cuda.h>

#include <algorithm>
#include <bit>

#include "core/text.h"

namespace sprat::cuda {
namespace {

constexpr int kRegistersPerBlock = 64 * 1024;
/// Inputs of this many tokens stay in L2 at model widths.
constexpr int kBandTokens = 1024;
constexpr int kMostWgmmaStages = 12;
/// Two barriers for each stage, and one for the sums of a split.
constexpr int kBarrierBytes = (2 * kMostWgmmaStages + 1) * sizeof(uint64_t);

BlockOrder block_order(const PackedShape& weight, int tokens, int block_tiles, int block_tokens) {
  return {.row_blocks = ceil_div(weight.rows, block_tiles * kTileRows),
          .token_blocks = ceil_div(tokens, block_tokens),
          .band_blocks = kBandTokens / block_tokens};
}

std::optional<Plan> plan_mma(const MatrixKernel& kernel, const PackedShape& weight, int tokens,
                             Tiling tiling) {
  const int warps = tiling.team_warps * tiling.splits;
  const int block_tiles = tiling.team_warps * kernel.warp_tiles;
  const BlockOrder order = block_order(weight, tokens, block_tiles, kernel.tokens);
  const unsigned band_blocks =
      std::bit_ceil(static_cast<unsigned>(std::min(order.band_blocks, order.token_blocks)));
  MmaSchedule schedule{.band_shift = std::countr_zero(band_blocks),
                       .team_warps = tiling.team_warps,
                       .teams = tiling.splits,
                       .stages = tiling.stages};
  const int rounds = ceil_div(weight.chunks, schedule.teams);
  schedule.input_bytes =
      std::min(tokens, kernel.tokens) * MmaSchedule::input_pitch(weight.format(), kernel.operand);
  schedule.stage_bytes = schedule.input_bytes + block_tiles * weight.tile.bytes;
  schedule.ring_bytes = std::min(schedule.stages, rounds) * schedule.stage_bytes;
  schedule.row_terms_offset =
      std::max(schedule.teams * schedule.ring_bytes,
               warps * kernel.warp_tiles * kernel.tokens / kGroupTokens * kSumBlockBytes);
  const int shared_bytes =
      schedule.row_terms_offset + block_tiles * kTileRowPairs * static_cast<int>(sizeof(RowTerms));
  if (shared_bytes > kernel.shared_budget() || schedule.teams > weight.chunks ||
      schedule.stages >= 2 * rounds ||
      warps * kWarpLanes * round_up(kernel.loaded.registers(), 8) > kRegistersPerBlock) {
    return std::nullopt;
  }
  return Plan{&kernel,
              {.grid = {order.row_blocks * band_blocks,
                        ceil_div<unsigned>(order.token_blocks, band_blocks)},
               .block = {kWarpLanes, tiling.team_warps, tiling.splits},
               .shared_bytes = shared_bytes},
              schedule};
}

std::optional<Plan> plan_wgmma(const MatrixKernel& kernel, const PackedShape& weight, int tokens,
                               Tiling tiling) {
  const int block_tiles = WgmmaSchedule::kConsumerWarps * kernel.warp_tiles;
  const int input_bytes = kernel.tokens * weight.format().chunk_columns() * size_of(kernel.operand);
  const int weight_bytes = block_tiles * weight.tile.bytes;
  const int scale_bytes =
      kernel.operand == Operand::E4M3 ? kernel.tokens * static_cast<int>(sizeof(float)) : 0;
  const int stage_bytes = input_bytes + weight_bytes + scale_bytes;
  const int groups = kernel.tokens / kGroupTokens;
  WgmmaSchedule schedule{.order = block_order(weight, tokens, block_tiles, kernel.tokens),
                         .splits = tiling.splits,
                         .split_chunks = ceil_div(weight.chunks, tiling.splits)};
  const int clusters = std::min(schedule.order.count(), kernel.resident_clusters.at(tiling.splits));
  const bool is_persistent = clusters < schedule.order.count();
  if (schedule.splits > groups || (schedule.splits - 1) * schedule.split_chunks >= weight.chunks ||
      (is_persistent && schedule.splits > 1)) {
    return std::nullopt;
  }
  schedule.stages =
      std::min({(kernel.shared_budget() - kBarrierBytes) / stage_bytes, kMostWgmmaStages,
                is_persistent ? kMostWgmmaStages : schedule.split_chunks + 1});
  schedule.weights_offset = schedule.stages * input_bytes;
  schedule.scales_offset = schedule.weights_offset + schedule.stages * weight_bytes;
  const int sum_bytes = block_tiles * round_up(groups, schedule.splits) * kSumBlockBytes;
  schedule.barriers_offset =
      std::max(schedule.stages * stage_bytes, schedule.splits > 1 ? sum_bytes : 0);
  const int shared_bytes = schedule.barriers_offset + kBarrierBytes;
  // A stage is handed back only once the next has arrived, so one alone would never be.
  if (schedule.stages < 2 || shared_bytes > kernel.shared_budget()) return std::nullopt;
  return Plan{&kernel,
              {.grid = {tiling.splits, static_cast<unsigned>(clusters)},
               .block = {WgmmaSchedule::kThreads},
               .shared_bytes = shared_bytes,
               .cluster_blocks = tiling.splits},
              schedule};
}

/// The inputs as rows of bytes, cut into boxes that are zero past either edge.
CUtensorMap input_map(const Inputs& inputs, int box_tokens) {
  // Found through the runtime, so that sprat loads on a machine with no driver.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "find the driver's tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const std::array<cuuint64_t, 2> extents{static_cast<cuuint64_t>(inputs.row_bytes),
                                          static_cast<cuuint64_t>(inputs.tokens)};
  const auto stride = static_cast<cuuint64_t>(inputs.stride_bytes);
  const std::array<cuuint32_t, 2> box{WgmmaSchedule::kBoxBytes,
                                      static_cast<cuuint32_t>(box_tokens)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map;
  const CUresult status = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<std::byte*>(inputs.data), extents.data(),
      &stride, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail("CUDA could not describe the input: driver error {}", static_cast<int>(status));
  }
  return map;
}

}  // namespace

std::optional<Plan> Plan::make(const KernelSet& kernels, const PackedShape& weight, int tokens,
                               Tiling tiling) {
  const MatrixKernel& kernel = kernels.matrix_kernels()[tiling.kernel];
  return (kernel.family == Family::Mma ? plan_mma : plan_wgmma)(kernel, weight, tokens, tiling);
}

void Plan::launch(const Product& product, Stream stream) const {
  if (const auto* mma = std::get_if<MmaSchedule>(&schedule)) {
    kernel->loaded.launch(shape, stream, product, *mma);
  } else {
    kernel->loaded.launch(shape, stream, product, std::get<WgmmaSchedule>(schedule),
                          input_map(product.inputs, kernel->tokens));
  }
}

std::string to_string(const Plan& plan) {
  constexpr std::array kOperands{"bf16", "fp16", "int8", "e4m3"};
  const auto describe = [&](std::string_view family, int row_warps, int splits, int stages) {
    return text("{} {} {}x{}, {} warp tiles, {} splits, {} stages", family,
                kOperands.at(static_cast<size_t>(plan.kernel->operand)),
                row_warps * plan.kernel->warp_tiles * kTileRows, plan.kernel->tokens,
                plan.kernel->warp_tiles, splits, stages);
  };
  if (const auto* mma = std::get_if<MmaSchedule>(&plan.schedule)) {
    return describe("mma", mma->team_warps, mma->teams, mma->stages);
  }
  const auto& wgmma = std::get<WgmmaSchedule>(plan.schedule);
  return describe("wgmma", WgmmaSchedule::kConsumerWarps, wgmma.splits, wgmma.stages);
}

}  // namespace sprat::cuda
