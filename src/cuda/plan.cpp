#include "cuda/plan.h"

#include <algorithm>
#include <bit>

#include "core/text.h"

namespace sprat::cuda {
namespace {

/// Inputs of this many tokens stay in L2 at model widths.
constexpr int kBandTokens = 1024;
constexpr int kBandGroups = 8;
constexpr int kLargestGridSide = 65535;
/// A ring of this many stages is not much slower than a longer one.
constexpr int kAmpleStages = 4;
/// Up to this width, outputs are stored sooner directly than through the producer.
constexpr int kWidestDirectTask = 64;

BlockOrder block_order(const PackedShape& weight, const Demand& demand, BlockTile tile) {
  const int row_blocks = ceil_div(weight.rows, tile.rows());
  if (demand.groups != 0) {
    // An expert's groups are neighbours, and in one band they share its weights in L2.
    const bool is_banded = demand.repeats_experts() && row_blocks >= kBandGroups;
    return {row_blocks, demand.most_groups, is_banded ? kBandGroups : 1};
  }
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
  const int routes = std::max(demand.summed_routes, 1);
  const int threads = routes * teams * tile.row_warps * kWarpLanes;
  BlockOrder order = block_order(weight, demand, tile);
  if (demand.groups != 0) order = {order.row_blocks, demand.most_groups / routes, 1};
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
  schedule.row_terms_offset = routes * teams *
                              std::max(MmaSchedule::kStages * schedule.stage_bytes,
                                       tile.tiles() * tile.tokens / kGroupTokens * kSumBlockBytes);
  const int shared_bytes = std::max(
      schedule.row_terms_offset + routes * tile.rows() / 2 * static_cast<int>(sizeof(RowTerms)),
      demand.groups == 0 ? 0
                         : even_share_bytes(gpu, int64_t{order.row_blocks} * order.token_blocks));
  if (shared_bytes > kernel.shared_budget() || teams > weight.chunks ||
      threads > kernel.loaded.most_threads() ||
      order.token_blocks > kLargestGridSide * static_cast<int>(band_blocks)) {
    return std::nullopt;
  }
  return Plan{&kernel,
              tiling,
              {.grid = {order.row_blocks * band_blocks,
                        ceil_div<unsigned>(order.token_blocks, band_blocks)},
               .block = {static_cast<unsigned>(tile.row_warps * kWarpLanes),
                         static_cast<unsigned>(teams), static_cast<unsigned>(routes)},
               .shared_bytes = shared_bytes},
              schedule};
}

/// Gives each block one task, and lays out the ring, the sums and the terms. Returns whether they
/// fit.
bool store_directly(const MatrixKernel& kernel, WgmmaSchedule& schedule,
                    LoadedKernel::Shape& shape) {
  const int blocks = schedule.task_tokens * kernel.tile.warp_tiles / kGroupTokens;
  const int sum_bytes =
      round_up(blocks, schedule.splits) * WgmmaSchedule::kConsumerWarps * kSumBlockBytes;
  const int terms_bytes = OutputLayout(kernel.tile, false).terms_bytes;
  const int room = kernel.shared_budget() - kSlotAlignment - terms_bytes;
  const int stages = std::min(schedule.split_chunks / schedule.teams, WgmmaSchedule::kMostSlots);
  const bool has_room_for_sums =
      std::min(stages, kAmpleStages) * schedule.stage_bytes + sum_bytes <= room;
  schedule.stores_directly = true;
  schedule.lap_stages =
      std::min(stages, (room - (has_room_for_sums ? sum_bytes : 0)) / schedule.stage_bytes);
  schedule.ring_bytes = schedule.lap_stages * schedule.stage_bytes;
  schedule.sums_offset = has_room_for_sums ? schedule.ring_bytes : 0;
  schedule.terms_offset = std::max(schedule.ring_bytes, schedule.sums_offset + sum_bytes);
  shape.grid.x = schedule.order.count();
  shape.shared_bytes = kSlotAlignment + schedule.terms_offset + terms_bytes;
  return schedule.terms_offset <= room &&
         schedule.lap_stages >= std::min(stages, WgmmaSchedule::kFewestStages - 1);
}

BlockOrder paired(BlockOrder order) {
  order.row_blocks = ceil_div(order.row_blocks, 2);
  return order;
}

/// Whether there are several waves of tasks, and no more of them in pairs.
bool pairs_fill_waves(const MatrixKernel& kernel, BlockOrder order) {
  const auto waves = ceil_div<unsigned>(order.count(), kernel.clusters.at(1).resident);
  return waves > 1 && paired(order).count() <= waves * kernel.clusters.at(2).resident;
}

/// Pairs read up to half as much from L2, which saves time where power is the limit.
void pair_blocks(const MatrixKernel& kernel, WgmmaSchedule& schedule, LoadedKernel::Shape& shape) {
  schedule.is_paired = true;
  schedule.order = paired(schedule.order);
  shape.grid = {std::min<unsigned>(schedule.order.count(), kernel.clusters.at(2).resident), 2};
  shape.cluster_blocks = 2;
  if (schedule.order.band_blocks > 1) schedule.order.band_blocks *= 2;  // Keeps a wave square.
}

std::optional<Plan> plan_wgmma(const MatrixKernel& kernel, const PackedShape& weight,
                               const Demand& demand, Tiling tiling) {
  Plan plan{.kernel = &kernel, .tiling = tiling};
  const bool is_grouped = demand.groups != 0;
  const int width = is_grouped ? task_width(kernel.tile, demand.tokens) : tiling.task_tokens;
  const int panel_bytes = kPanelTiles * weight.tile.bytes;
  const int split_chunks = round_up(ceil_div(weight.chunks, tiling.splits), tiling.teams);
  const int budget = kernel.shared_budget();
  const int weight_bytes = kernel.tile.rows() / kPanelRows * panel_bytes;
  const int scale_bytes =
      weight.has_chunk_scales(kernel.operand) ? tiling.teams * width * int{sizeof(float)} : 0;
  const int inputs_offset = round_up(weight_bytes + scale_bytes, kSlotAlignment);
  WgmmaSchedule schedule{.order = block_order(weight, demand, plan.tile()),
                         .panel_bytes = panel_bytes,
                         .stage_step = static_cast<unsigned>(tiling.teams * panel_bytes),
                         .scales_offset = weight_bytes,
                         .inputs_offset = inputs_offset,
                         .task_tokens = width,
                         .splits = tiling.splits,
                         .teams = tiling.teams,
                         .split_chunks = split_chunks,
                         .ring_bytes = budget - kSlotAlignment};
  schedule.stage_bytes =
      schedule.stage_bytes_at(width, weight.format().chunk_columns() * size_of(kernel.operand));
  const unsigned tasks = schedule.order.count();
  const unsigned clusters = std::min<unsigned>(tasks, kernel.clusters.at(tiling.splits).resident);
  const bool is_split = tiling.splits * tiling.teams > 1;
  if (WgmmaSchedule::kFewestStages * schedule.stage_bytes > schedule.ring_bytes ||
      (tiling.splits - 1) * split_chunks >= weight.chunks || weight.chunks % tiling.teams != 0 ||
      (is_split && (clusters < tasks || tiling.splits > width / kGroupTokens))) {
    return std::nullopt;
  }
  schedule.lap_stages =
      std::min(schedule.ring_bytes / schedule.stage_bytes, WgmmaSchedule::kMostSlots);
  plan.shape = {.grid = {clusters, static_cast<unsigned>(tiling.splits)},
                .block = {WgmmaSchedule::kThreads},
                .shared_bytes = budget,
                .cluster_blocks = static_cast<unsigned>(tiling.splits)};
  if (!is_grouped && clusters == tasks && (is_split || width <= kWidestDirectTask) &&
      !store_directly(kernel, schedule, plan.shape)) {
    return std::nullopt;
  }
  schedule.reads_weights_once =
      is_grouped ? !demand.repeats_experts() : schedule.order.token_blocks == 1;
  plan.schedule = schedule;
  plan.pairs_blocks = !schedule.stores_directly &&
                      (is_grouped ? demand.rereads_slots(weight) : !schedule.reads_weights_once) &&
                      pairs_fill_waves(kernel, schedule.order);
  return plan;
}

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

BlockTile Plan::tile() const {
  BlockTile tile = kernel->tile;
  tile.row_warps /= tiling.teams;
  if (tiling.task_tokens != 0) tile.tokens = tiling.task_tokens;
  return tile;
}

void Plan::launch(const Product& product, Stream stream) const {
  if (const auto* mma = std::get_if<MmaSchedule>(&schedule)) {
    return kernel->loaded.launch(shape, stream, product, *mma);
  }
  WgmmaSchedule wgmma = std::get<WgmmaSchedule>(schedule);
  LoadedKernel::Shape taken = shape;
  const bool is_grouped = product.groups.most != 0;
  if (product.groups.reads_tokens)
    return kernel->loaded.launch(taken, stream, product, wgmma, InputMaps{});
  // An output slot holds only 16-bit outputs, and the producer stores only whole pieces. Without a
  // split, the sums always fit where the ring was.
  if (!is_grouped && !wgmma.stores_directly && !product.outputs.stores_pieces) {
    store_directly(*kernel, wgmma, taken);
  } else if (pairs_blocks) {
    pair_blocks(*kernel, wgmma, taken);
  }
  const auto map = [&](int tokens) {
    return input_map(product.inputs, wgmma.is_paired ? tokens / 2 : tokens);
  };
  kernel->loaded.launch(taken, stream, product, wgmma,
                        is_grouped ? InputMaps{map(WgmmaSchedule::kGroupBoxTokens),
                                               map(WgmmaSchedule::kShortBoxTokens)}
                                   : InputMaps{map(wgmma.task_tokens), {}});
}

std::string to_string(const Plan& plan) {
  constexpr std::array kOperands{"bf16", "fp16", "int8", "e4m3"};
  const MatrixKernel& kernel = *plan.kernel;
  const BlockTile tile = plan.tile();
  return text("{} {} {}x{}x{}/{}{}{}{}", kernel.family == Family::Mma ? "mma" : "wgmma",
              kOperands.at(static_cast<size_t>(kernel.operand)), tile.row_warps,
              tile.warp_tiles * kTileRows, tile.tokens, plan.tiling.splits * plan.tiling.teams,
              tile.is_transposed ? " transposed" : "",
              kernel.family == Family::Mma || kernel.tile.tokens == tile.tokens
                  ? ""
                  : text(" of {}", kernel.tile.tokens),
              plan.pairs_blocks ? " in pairs" : "");
}

}  // namespace sprat::cuda
