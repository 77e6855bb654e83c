// Each estimate names the resources that can bound a kernel and blends their times. The constants
// were fitted on an H100 to 3,000 timings of plans, both chained and after another kernel.

#include "cuda/cost_model.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace sprat::cuda {
namespace {

constexpr int kSchedulers = 4;  // In a multiprocessor.
constexpr int kRegistersPerMultiprocessor = 64 * 1024;
/// From L2 to one multiprocessor.
constexpr double kL2BytesPerMicrosecond = 70e3;

/// The longest of times that overlap imperfectly: the lower the `power`, the more the others add.
double overlapped(double power, std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, power);
  return std::pow(sum, 1 / power);
}

/// The sizes that both kernels' estimates start from.
struct Work {
  Work(const Gpu& gpu, const PackedShape& weight, const Demand& demand, const Plan& plan)
      : tile(plan.kernel->tile),
        chunk_bytes(weight.format().chunk_columns() * size_of(plan.kernel->operand)),
        steps(chunk_bytes / kStepBytes),
        rounds(ceil_div(weight.chunks, plan.splits)) {
    const double groups = std::max(demand.groups, 1);
    blocks = groups * ceil_div(weight.rows, tile.rows()) * ceil_div(demand.tokens, tile.tokens);
    // An expert's groups run one after another, so the later ones find only a small image in L2.
    const auto image_bytes = static_cast<double>(weight.row_terms_offset);
    const double experts = std::max(demand.experts, 1);
    const double misses = std::min(2 * image_bytes / gpu.l2_bytes, 1.0);
    const double weight_bytes = (experts + misses * (groups - experts)) * image_bytes;
    const double token_bytes = 1.0 * weight.chunks * chunk_bytes + 2.0 * weight.rows;
    memory_microseconds =
        (weight_bytes + groups * demand.tokens * token_bytes) / gpu.bytes_per_microsecond;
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
  if (size_of(operand) == 1) return format.code == Code::Int4 ? 18 : 0;
  if (is_plain(format.code)) return 0;
  constexpr double kReloadSlots = 22;
  const double codes = format.code == Code::Int8 ? 14 : (format.code == Code::Int4 ? 12 : 8);
  return codes + kReloadSlots * kStepColumns / format.reload_columns;
}

double mma_microseconds(const Gpu& gpu, const PackedShape& weight, const Demand& demand,
                        const Plan& plan) {
  constexpr double kLaunch = 1.5;
  constexpr double kSlotsPerMicrosecond = 2300;
  constexpr double kSetUpSlots = 260;
  constexpr double kGroupSlots = 60;
  constexpr double kTokenCopySlots = 3;
  constexpr double kMmaSlots = 7;
  constexpr double kInputLoadSlots = 12;
  constexpr double kRoundLatency = 0.2;
  /// Where blocks leave room, they land unevenly among those of the kernel before.
  constexpr double kCrowding = 1.06;
  /// Memory drains at the end for longer, the more each warp has to read.
  constexpr double kDrain = 0.15;

  const Work work(gpu, weight, demand, plan);
  const BlockTile tile = work.tile;
  const int warps = tile.row_warps * plan.splits;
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
      kTokenCopySlots * block_tokens / tile.row_warps + work.steps * step_slots;
  const double warp =
      (kSetUpSlots + (demand.groups != 0 ? kGroupSlots : 0) + work.rounds * round_slots) /
      kSlotsPerMicrosecond;

  const double issue =
      std::ceil(share * warps / kSchedulers) * warp * (share < resident ? kCrowding : 1);
  const double latency = std::ceil(share / resident) * (warp + work.rounds * kRoundLatency);
  const double l2 = share * weight.chunks *
                    (tile.tiles() * weight.tile.bytes + block_tokens * work.chunk_bytes) /
                    kL2BytesPerMicrosecond;
  const double warp_kilobytes = work.rounds / 1024.0 * tile.warp_tiles * weight.tile.bytes;
  return kLaunch + overlapped(5, {issue, latency, l2, work.memory_microseconds}) +
         kDrain * std::sqrt(warp_kilobytes * work.memory_microseconds);
}

double wgmma_microseconds(const Gpu& gpu, const PackedShape& weight, const Demand& demand,
                          const Plan& plan) {
  constexpr double kLaunch = 1.9;
  constexpr double kMmaPerToken = 0.61e-3;  // For a step of both warpgroups.
  constexpr double kDecodeSlot = 1.75e-3;
  constexpr double kStepLatency = 0.03;
  constexpr double kPromotionPerToken = 2.75e-3;
  constexpr double kInputScalesPerToken = 1.6e-3;
  constexpr double kShortRingStall = 0.18;
  constexpr double kSplit = 0.45;
  constexpr double kSplitPerOutput = 1.35e-4;
  constexpr double kCrowding = 1.16;

  const Work work(gpu, weight, demand, plan);
  const BlockTile tile = work.tile;
  const Operand operand = plan.kernel->operand;
  const ClusterCounts clusters = plan.kernel->clusters.at(plan.splits);
  double share = std::ceil(work.blocks / std::max(clusters.alone, 1));
  if (share == 1 && clusters.resident > clusters.alone) share = kCrowding;

  // FP8 weights with a scale for each chunk come with inputs that have one too.
  const bool has_input_scales = weight.format().code == Code::E4M3 && weight.tile.scale_bytes != 0;
  const double promotion = operand == Operand::E4M3
                               ? kPromotionPerToken + (has_input_scales ? kInputScalesPerToken : 0)
                               : 0;
  const double tensor = kMmaPerToken * tile.warp_tiles * work.steps * tile.tokens;
  const double serial =
      tile.warp_tiles *
      (work.steps * (kDecodeSlot * decode_slots(weight.format(), operand) + kStepLatency) +
       promotion * tile.tokens);
  const int stage_bytes = tile.tiles() * weight.tile.bytes + tile.tokens * work.chunk_bytes;
  const double chunk = overlapped(4, {tensor, serial, stage_bytes / kL2BytesPerMicrosecond}) +
                       (3 * stage_bytes > plan.kernel->shared_budget() ? kShortRingStall : 0);
  const double split = plan.splits > 1 ? kSplit + kSplitPerOutput * tile.rows() * tile.tokens : 0;
  return kLaunch + split + overlapped(2.5, {share * work.rounds * chunk, work.memory_microseconds});
}

}  // namespace

double product_microseconds(const Gpu& gpu, const PackedShape& weight, const Demand& demand,
                            const Plan& plan) {
  const auto estimate = plan.kernel->family == Family::Mma ? mma_microseconds : wgmma_microseconds;
  return estimate(gpu, weight, demand, plan);
}

double pass_microseconds(const Gpu& gpu, double bytes) {
  constexpr double kLaunch = 2.75;
  return kLaunch + bytes / gpu.bytes_per_microsecond;
}

double prepare_microseconds(const Gpu& gpu, const PackedShape& weight, int tokens) {
  constexpr double kBytesPerInput = 3;  // Read in 16 bits, and written in 8.
  return pass_microseconds(gpu, kBytesPerInput * tokens * weight.columns);
}

}  // namespace sprat::cuda
