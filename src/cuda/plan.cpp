#include "cuda/plan.h"

#include <algorithm>
#include <bit>

#include "core/text.h"

namespace sprat::cuda {
namespace {

/// Inputs of this many tokens stay in L2 at model widths.
constexpr int kBandTokens = 1024;
constexpr int kLargestGridSide = 65535;
constexpr int kMostWgmmaStages = 12;
/// Two barriers for each stage, and one for the sums of a split.
constexpr int kBarrierBytes = (2 * kMostWgmmaStages + 1) * sizeof(uint64_t);

BlockOrder block_order(const PackedShape& weight, const Demand& demand, BlockTile tile) {
  const int row_blocks = ceil_div(weight.rows, tile.rows());
  if (demand.groups != 0) return {row_blocks, demand.most_groups, 1};
  return {row_blocks, ceil_div(demand.tokens, tile.tokens), kBandTokens / tile.tokens};
}

/// Shared memory that lets a multiprocessor hold no more than its even share of `blocks`. Otherwise
/// a small grid that follows a full one crowds onto the first few that come free.
int even_share_bytes(const Gpu& gpu, int64_t blocks) {
  constexpr int kGranule = 128;
  const auto share = static_cast<int>(ceil_div<int64_t>(blocks, gpu.multiprocessors));
  const int bytes = gpu.shared_bytes_per_multiprocessor / share / kGranule * kGranule;
  return std::min(bytes - kReservedSharedBytes, kPortableSharedBytes);
}

std::optional<Plan> plan_mma(const Gpu& gpu, const MatrixKernel& kernel, const PackedShape& weight,
                             const Demand& demand, Tiling tiling) {
  const BlockTile tile = kernel.tile;
  const int teams = tiling.splits;
  const int threads = teams * tile.row_warps * kWarpLanes;
  const BlockOrder order = block_order(weight, demand, tile);
  const unsigned band_blocks =
      std::bit_ceil(static_cast<unsigned>(std::min(order.band_blocks, order.token_blocks)));
  const unsigned share_bytes = kPanelTiles * weight.tile.bytes;
  MmaSchedule schedule{.band_shift = std::countr_zero(band_blocks),
                       .share_bytes = share_bytes,
                       .round_bytes = teams * share_bytes,
                       .inputs_offset = tile.tiles() * weight.tile.bytes};
  schedule.stage_bytes =
      schedule.inputs_offset + (tile.row_warps == 1 ? demand.tokens : tile.tokens) *
                                   MmaSchedule::input_pitch(weight.format(), kernel.operand);
  schedule.row_terms_offset =
      teams * std::max(MmaSchedule::kStages * schedule.stage_bytes,
                       tile.tiles() * tile.tokens / kGroupTokens * kSumBlockBytes);
  const int shared_bytes = std::max(
      schedule.row_terms_offset + tile.rows() / 2 * static_cast<int>(sizeof(RowTerms)),
      demand.groups == 0 ? 0
                         : even_share_bytes(gpu, int64_t{order.row_blocks} * order.token_blocks));
  if (shared_bytes > kernel.shared_budget() || teams > weight.chunks ||
      threads > kernel.loaded.most_threads() ||
      order.token_blocks > kLargestGridSide * static_cast<int>(band_blocks)) {
    return std::nullopt;
  }
  return Plan{
      &kernel,
      teams,
      {.grid = {order.row_blocks * band_blocks,
                ceil_div<unsigned>(order.token_blocks, band_blocks)},
       .block = {static_cast<unsigned>(tile.row_warps * kWarpLanes), static_cast<unsigned>(teams)},
       .shared_bytes = shared_bytes},
      schedule};
}

std::optional<Plan> plan_wgmma(const MatrixKernel& kernel, const PackedShape& weight,
                               const Demand& demand, Tiling tiling) {
  const BlockTile tile = kernel.tile;
  const int input_bytes = tile.tokens * weight.format().chunk_columns() * size_of(kernel.operand);
  const int weight_bytes = tile.tiles() * weight.tile.bytes;
  const int scale_bytes =
      kernel.operand == Operand::E4M3 ? tile.tokens * static_cast<int>(sizeof(float)) : 0;
  const int stage_bytes = input_bytes + weight_bytes + scale_bytes;
  const int groups = tile.tokens / kGroupTokens;
  WgmmaSchedule schedule{.order = block_order(weight, demand, tile),
                         .splits = tiling.splits,
                         .split_chunks = ceil_div(weight.chunks, tiling.splits)};
  const int clusters = std::min(schedule.order.count(), kernel.clusters.at(tiling.splits).resident);
  const bool is_persistent = clusters < schedule.order.count();
  if (schedule.splits > groups || (schedule.splits - 1) * schedule.split_chunks >= weight.chunks ||
      ((is_persistent || demand.groups != 0) && schedule.splits > 1)) {
    return std::nullopt;
  }
  schedule.stages =
      std::min({(kernel.shared_budget() - kBarrierBytes) / stage_bytes, kMostWgmmaStages,
                is_persistent ? kMostWgmmaStages : schedule.split_chunks + 1});
  schedule.weights_offset = schedule.stages * input_bytes;
  schedule.scales_offset = schedule.weights_offset + schedule.stages * weight_bytes;
  const int sum_bytes = tile.tiles() * round_up(groups, schedule.splits) * kSumBlockBytes;
  schedule.barriers_offset =
      std::max(schedule.stages * stage_bytes, schedule.splits > 1 ? sum_bytes : 0);
  const int shared_bytes = schedule.barriers_offset + kBarrierBytes;
  // A stage is handed back only once the next has arrived, so one alone would never be.
  if (schedule.stages < 2 || shared_bytes > kernel.shared_budget()) return std::nullopt;
  return Plan{&kernel,
              schedule.splits,
              {.grid = {static_cast<unsigned>(tiling.splits), static_cast<unsigned>(clusters)},
               .block = {WgmmaSchedule::kThreads},
               .shared_bytes = shared_bytes,
               .cluster_blocks = static_cast<unsigned>(tiling.splits)},
              schedule};
}

/// The inputs as rows of bytes, cut into boxes that are zero past either edge.
CUtensorMap input_map(const Inputs& inputs, int box_tokens) {
  static const auto encode = SPRAT_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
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

std::optional<Plan> Plan::make(const Gpu& gpu, const KernelSet& kernels, const PackedShape& weight,
                               const Demand& demand, Tiling tiling) {
  const MatrixKernel& kernel = kernels.matrix_kernels()[tiling.kernel];
  return kernel.family == Family::Mma ? plan_mma(gpu, kernel, weight, demand, tiling)
                                      : plan_wgmma(kernel, weight, demand, tiling);
}

void Plan::launch(const Product& product, Stream stream) const {
  if (const auto* mma = std::get_if<MmaSchedule>(&schedule)) {
    kernel->loaded.launch(shape, stream, product, *mma);
  } else {
    kernel->loaded.launch(shape, stream, product, std::get<WgmmaSchedule>(schedule),
                          input_map(product.inputs, kernel->tile.tokens));
  }
}

std::string to_string(const Plan& plan) {
  constexpr std::array kOperands{"bf16", "fp16", "int8", "e4m3"};
  const Kernel& kernel = *plan.kernel;
  return text("{} {} {}x{}x{}/{}", kernel.family == Family::Mma ? "mma" : "wgmma",
              kOperands.at(static_cast<size_t>(kernel.operand)), kernel.tile.row_warps,
              kernel.tile.warp_tiles * kTileRows, kernel.tile.tokens, plan.splits);
}

}  // namespace sprat::cuda
