// Each estimate names the resources that can bound a kernel and blends their times. The constants
// were fitted on an H100 to timings of the plans for 450 products, both chained and after another
// kernel. The plan that they favour is on average 2% slower than the fastest.

#include "cuda/cost_model.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace sprat::cuda {
namespace {

constexpr int kSchedulers = 4;  // In a multiprocessor.
constexpr int kRegistersPerMultiprocessor = 64 * 1024;

/// The longest of times that overlap imperfectly: the lower the `power`, the more the others add.
double overlapped(double power, std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, power);
  return std::pow(sum, 1 / power);
}

/// The sizes that both kernels' estimates start from.
struct Work {
  Work(const Gpu& gpu, const PackedShape& weight, const Demand& demand, const Plan& plan)
      : tile(plan.tile()),
        chunk_bytes(weight.format().chunk_columns() * size_of(plan.kernel->operand)),
        steps(chunk_bytes / kStepBytes),
        rounds(ceil_div(weight.chunks, plan.tiling.splits * plan.tiling.teams)) {
    const double groups = std::max(demand.groups, 1);
    blocks = groups / std::max(demand.summed_routes, 1) * ceil_div(weight.rows, tile.rows()) *
             ceil_div(demand.tokens, tile.tokens);
    // An expert's later groups find only a small image in L2, and not all of that.
    constexpr double kFewestMisses = 0.15;
    const auto image_bytes = static_cast<double>(weight.row_terms_offset);
    const double experts = std::max(demand.experts, 1);
    const double misses = std::min(kFewestMisses + 2 * image_bytes / gpu.l2_bytes, 1.0);
    const double weight_bytes = (experts + misses * (groups - experts)) * image_bytes;
    const int tokens = demand.groups != 0 ? demand.mean_tokens : demand.tokens;
    const double token_bytes = 1.0 * weight.chunks * chunk_bytes + 2.0 * weight.rows;
    memory_microseconds =
        (weight_bytes + groups * tokens * token_bytes) / gpu.bytes_per_microsecond;
  }

  BlockTile tile;
  int chunk_bytes;  ///< Of one token.
  int steps;        ///< In a chunk.
  int rounds;       ///< Chunks for each split.
  double blocks;    ///< Of the output.
  double memory_microseconds;
};

/// Issue slots that decoding a fragment takes.
double decode_slots(Format format, Operand operand) {
  if (size_of(operand) == 1) return format.code == Code::Int4 ? 16 : 0;
  if (is_plain(format.code)) return 0;
  double codes = format.is_lean ? 9 : 13;
  if (format.code != Code::Int4)
    codes = format.code == Code::E2M1 ? 12 : (format.code == Code::Int8 ? 14 : 16);
  const double reload = format.has_fixed_scales() ? 2 : 12;
  return codes + reload * kStepColumns / format.reload_columns;
}

double mma_microseconds(const Gpu& gpu, const PackedShape& weight, const Demand& demand,
                        const Plan& plan) {
  constexpr double kLaunch = 1.04;
  constexpr double kSlotsPerMicrosecond = 2710;
  constexpr double kSetUpSlots = 286;
  constexpr double kTokenCopySlots = 0.39;
  constexpr double kMmaSlots = 0.42;
  constexpr double kInputLoadSlots = 27.8;
  constexpr double kInt8Factor = 1.68;
  constexpr double kRoundLatency = 0.286;
  constexpr double kL2BytesPerMicrosecond = 76e3;  // To one multiprocessor.
  /// A block that first has to find its expert starts its reads later.
  constexpr double kGroupLatency = 1.54;
  constexpr double kGroupStall = 0.081;
  constexpr double kGroupTeamTile = 0.084;  // Its sums meet with nothing to overlap them.
  /// Where blocks leave room, they land unevenly among those of the kernel before.
  constexpr double kCrowding = 1.17;
  constexpr int kWideTokens = 32;
  /// Memory drains at the end for longer, the more each warp has to read.
  constexpr double kDrain = 0.039;

  const Work work(gpu, weight, demand, plan);
  const BlockTile tile = work.tile;
  const int routes = std::max(demand.summed_routes, 1);
  const int warps = routes * tile.row_warps * plan.tiling.splits;
  const int threads = warps * kWarpLanes;
  const double resident = std::min(
      {kRegistersPerMultiprocessor / (round_up(plan.kernel->loaded.registers(), 8) * threads),
       gpu.shared_bytes_per_multiprocessor / (plan.shape.shared_bytes + kReservedSharedBytes),
       gpu.threads_per_multiprocessor / threads});
  const double share = std::ceil(work.blocks / gpu.multiprocessors);  // Of the busiest.

  const double block_tokens = std::min(demand.tokens, tile.tokens);
  const double groups = 1.0 * tile.tokens / kGroupTokens;
  const double step_slots =
      tile.warp_tiles * (decode_slots(weight.format(), plan.kernel->operand) + kMmaSlots * groups) +
      kInputLoadSlots * groups;
  const double round_slots =
      kTokenCopySlots * block_tokens / tile.row_warps +
      work.steps * step_slots * (plan.kernel->operand == Operand::Int8 ? kInt8Factor : 1);
  const double warp = (kSetUpSlots + work.rounds * round_slots) / kSlotsPerMicrosecond;
  const bool is_grouped = demand.groups != 0;

  // Two launches of wide blocks that fit side by side stay even.
  const bool is_wide = !is_grouped && tile.tokens >= kWideTokens;
  const bool crowds = share < resident && (!is_wide || 2 * share > resident);
  const double issue = std::ceil(share * warps / kSchedulers) * warp * (crowds ? kCrowding : 1);
  const double latency = std::ceil(share / resident) *
                         (warp + work.rounds * kRoundLatency + (is_grouped ? kGroupLatency : 0));
  const double l2 = share * routes * weight.chunks *
                    (tile.tiles() * weight.tile.bytes + block_tokens * work.chunk_bytes) /
                    kL2BytesPerMicrosecond;
  const double warp_kilobytes = work.rounds / 1024.0 * tile.warp_tiles * weight.tile.bytes;
  const double memory = work.memory_microseconds + (is_grouped ? share * kGroupStall : 0);
  return kLaunch + overlapped(5.3, {issue, latency, l2, memory}) +
         (is_grouped ? kGroupTeamTile * routes * plan.tiling.splits * tile.warp_tiles : 0) +
         kDrain * std::sqrt(warp_kilobytes * work.memory_microseconds);
}

/// Cycles of a multiprocessor for one stage of one block, with `together` blocks on it.
double stage_cycles(const PackedShape& weight, const Demand& demand, const Plan& plan,
                    const Work& work, double width, double together) {
  /// Of the issue slots, while the tensor cores run.
  constexpr double kMmaShare = 0.51;
  constexpr double kDecodeCycles = 2.38;
  constexpr double kPromotionCycles = 1.17;  // For each token.
  constexpr double kTokenScaleCycles = 1.25;
  constexpr double kCopyCycles = 2.54;  // For each box row of a group.
  constexpr double kScaleCopyCycles = 1.08;
  constexpr double kSharedBytesPerCycle = 122;
  // Of one warpgroup's chain of instructions.
  constexpr double kLatency = 470;
  constexpr double kDecodeLatency = 1.37;
  constexpr double kPromotionLatency = 0.378;
  constexpr double kMmaLatency = 0.263;

  const BlockTile tile = plan.kernel->tile;
  const Operand operand = plan.kernel->operand;
  const double panels = 1.0 * tile.rows() / kPanelRows;
  const double tensor = panels * work.steps * width / 2;
  const double decode = work.steps * decode_slots(weight.format(), operand);
  const bool scales_tokens = weight.has_chunk_scales(operand) && !tile.is_transposed;
  const double promotion =
      operand == Operand::E4M3
          ? width * (kPromotionCycles + (scales_tokens ? kTokenScaleCycles : 0))
          : 0;
  const double input_bytes = width * work.chunk_bytes;
  const double issue =
      kMmaShare * tensor + panels * (kDecodeCycles * decode + promotion) +
      (demand.groups != 0 ? kCopyCycles * input_bytes / WgmmaSchedule::kBoxBytes : 0) +
      (weight.has_chunk_scales(operand) ? kScaleCopyCycles * width : 0);
  const double latency =
      kLatency + kMmaLatency * tensor +
      tile.warp_tiles * (kDecodeLatency * decode + kPromotionLatency * promotion);
  // Everything is written once, and each panel's MMAs read the inputs.
  const double shared =
      (2.0 * tile.tiles() * weight.tile.bytes + (plan.tiling.teams + panels) * input_bytes) /
      kSharedBytesPerCycle;
  return overlapped(10, {tensor, issue, shared, latency / together});
}

double wgmma_microseconds(const Gpu& gpu, const PackedShape& weight, const Demand& demand,
                          const Plan& plan) {
  constexpr double kLaunch = 1.86;
  /// A block starts sooner beside a small block of the previous kernel, or beside the quantizer.
  constexpr double kLateStart = 0.8;
  constexpr double kBesideQuantizer = -0.42;
  constexpr double kCyclesPerMicrosecond = 1850;
  constexpr double kCopyLatency = 1.16;
  constexpr double kL2BytesPerMicrosecond = 90e3;  // For each multiprocessor, when all read.
  constexpr double kOutputSlot = 0.92;
  constexpr double kOutput = 2.9e-5;
  constexpr double kSplit = 0.186;
  constexpr double kSentOutput = 1.68e-4;
  /// Small blocks in large clusters land unevenly.
  constexpr double kCrowding = 1.045;

  const Work work(gpu, weight, demand, plan);
  const MatrixKernel& kernel = *plan.kernel;
  const auto& schedule = std::get<WgmmaSchedule>(plan.schedule);
  const int splits = schedule.splits;
  const int granule = width_granule(kernel.tile, demand.mean_tokens);
  const bool is_grouped = demand.groups != 0;
  const double width =
      is_grouped ? std::max<double>(
                       granule, demand.mean_tokens + std::max(granule - demand.granule, 0) / 2.0)
                 : schedule.task_tokens;
  double share = std::ceil(work.blocks / std::max(kernel.clusters.at(splits).alone, 1));
  const double together = std::min<double>(share, kernel.blocks_per_multiprocessor());
  const bool starts_early = share < kernel.blocks_per_multiprocessor();
  if (starts_early && splits > 2) share = kCrowding;

  const double bytes =
      kernel.tile.tiles() * weight.tile.bytes + schedule.teams * width * work.chunk_bytes;
  const double lap = is_grouped ? std::min<double>(std::floor(schedule.ring_bytes / bytes),
                                                   WgmmaSchedule::kMostSlots)
                                : schedule.lap_stages;
  const double refill =
      kCopyLatency / std::max(lap - 1, 1.0) / (work.rounds > schedule.lap_stages ? 1 : 2);
  const double stage = overlapped(
      10, {stage_cycles(weight, demand, plan, work, width, together) / kCyclesPerMicrosecond,
           refill / together});
  const double outputs = kernel.tile.rows() * width;
  const double task = work.rounds * stage +
                      (schedule.stores_directly ? 0 : kOutputSlot / together) + kOutput * outputs;
  const double l2 =
      work.blocks * splits * work.rounds * bytes / (kL2BytesPerMicrosecond * gpu.multiprocessors);
  const double start =
      kernel.leaves_room_for_quantizer() ? kBesideQuantizer : (starts_early ? 0 : kLateStart);
  const double split = splits > 1 ? kSplit + kSentOutput * outputs * (splits - 1) / splits : 0;
  return kLaunch + start + split + overlapped(5, {share * task, work.memory_microseconds, l2});
}

}  // namespace

double product_microseconds(const Gpu& gpu, const PackedShape& weight, const Demand& demand,
                            const Plan& plan) {
  const auto estimate = plan.kernel->family == Family::Mma ? mma_microseconds : wgmma_microseconds;
  return estimate(gpu, weight, demand, plan);
}

double pass_microseconds(const Gpu& gpu, double bytes) {
  constexpr double kLaunch = 2.3;
  return kLaunch + bytes / gpu.bytes_per_microsecond;
}

double prepare_microseconds(const Gpu& gpu, const PackedShape& weight, int tokens) {
  constexpr double kBytesPerInput = 3;  // Read in 16 bits, and written in 8.
  return pass_microseconds(gpu, kBytesPerInput * tokens * weight.columns);
}

}  // namespace sprat::cuda
