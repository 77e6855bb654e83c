#include "cuda/device/pairs.cuh"
#include "cuda/device/preparation.cuh"

namespace sprat::cuda {
namespace {

constexpr int kPieceWordCount = kPieceColumns / 2;
constexpr int kChunkLanes = Preparation::kChunkLanes;

// Magnitudes are compared as their bits, by which an infinity or a NaN beats any number.

/// Of each aligned run of `lanes` lanes. The whole warp calls it.
SPRAT_DEVICE unsigned largest_of_lanes(unsigned magnitude, int lanes) {
  if (lanes >= kWarpLanes) return __reduce_max_sync(~0U, magnitude);
  for (int distance = 1; distance < lanes; distance *= 2) {
    magnitude = max(magnitude, __shfl_xor_sync(~0U, magnitude, distance));
  }
  return magnitude;
}

SPRAT_DEVICE unsigned largest_of_row(unsigned magnitude) {
  __shared__ unsigned of_warp[Preparation::kMostThreads / kWarpLanes];
  magnitude = largest_of_lanes(magnitude, static_cast<int>(blockDim.x));
  if (blockDim.x <= kWarpLanes) return magnitude;
  const unsigned lane = threadIdx.x % kWarpLanes;
  if (lane == 0) of_warp[threadIdx.x / kWarpLanes] = magnitude;
  __syncthreads();
  return __reduce_max_sync(~0U, lane < blockDim.x / kWarpLanes ? of_warp[lane] : 0);
}

/// Each thread holds its pieces of the row as they are stored, so all its loads are in flight at
/// once and the row is read only once.
template <Operand kSource, Operand kOperand, int kPieces>
__global__ void __maxnreg__((kPieces == 1 ? 32 : 64))
    quantize(const __grid_constant__ Preparation job) {
  using P = Pair<kSource>;
  release_next_kernel();
  fetch_arguments(job);
  // In a linear layer it is read like a weight.
  const bool is_routed = job.routes.ids != nullptr;
  StoredGrid stored = job.stored_grid == nullptr || is_routed ? StoredGrid{1, 0} : *job.stored_grid;
  wait_for_previous_kernel();
  const unsigned index = blockIdx.x * blockDim.y + threadIdx.y;
  const Assignment assignment(job, min(index, job.jobs - 1));
  const bool is_active = index < job.jobs && assignment.image_offset >= 0;
  if (__all_sync(~0U, !is_active)) return;
  const auto column_of = [](int i) {
    return static_cast<int>((i * blockDim.x + threadIdx.x) * kPieceColumns);
  };
  const auto has_piece = [&](int i) {
    return i == 0 || i * blockDim.x * kPieceColumns < job.packed_columns;
  };

  const std::byte* source = job.source + assignment.source_row * job.source_stride_bytes;
  uint4 halves[kPieces][2] = {};
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    if (!is_active || column_of(i) >= job.columns) continue;
    halves[i][0] = reinterpret_cast<const uint4*>(source + 2 * column_of(i))[0];
    halves[i][1] = reinterpret_cast<const uint4*>(source + 2 * column_of(i))[1];
  }
  if (is_routed && is_active && job.stored_grid != nullptr)
    stored = *assignment.own(job.stored_grid);
  uint32_t words[kPieces][kPieceWordCount];
  memcpy(words, halves, sizeof(words));
  unsigned magnitudes[kPieces] = {};
  unsigned largest = 0;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    if (!has_piece(i)) break;
    uint32_t pair = words[i][0];
#pragma unroll
    for (int j = 1; j < kPieceWordCount; ++j) pair = P::larger_magnitudes(pair, words[i][j]);
    magnitudes[i] = __float_as_uint(P::to_floats(P::larger_magnitudes(pair, P::both(pair, 1))).x);
    largest = max(largest, magnitudes[i]);
  }

  const auto scale_for = [&](unsigned bits) {
    const float magnitude = __uint_as_float(bits);
    return isfinite(magnitude) ? completed_grid(job.rounding, stored, 0, magnitude).scale : NAN;
  };
  const bool has_groups = job.rounding.scaling == InputFormat::Scaling::PerGroup;
  float scale = has_groups ? 0 : scale_for(largest_of_row(largest));
  if (!has_groups && is_active && threadIdx.x == 0) job.token_scales[assignment.row] = scale;
  // Otherwise the scale follows the largest input.
  const bool clamps = job.rounding.scaling == InputFormat::Scaling::Static ||
                      job.rounding.max_magnitude > 0 ||
                      job.rounding.scale_type == InputFormat::ScaleType::E4M3;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    if (!has_piece(i)) break;
    if (has_groups) scale = scale_for(largest_of_lanes(magnitudes[i], kChunkLanes));
    if (!is_active || column_of(i) >= job.packed_columns) continue;
    if (has_groups && threadIdx.x % kChunkLanes == 0) {
      job.group_scales[column_of(i) / (kChunkLanes * kPieceColumns) * job.rows + assignment.row] =
          scale;
    }
    Piece piece;
#pragma unroll
    for (int j = 0; j < kPieceWordCount; ++j) {
      const float2 pair = P::to_floats(words[i][j]);
      piece[2 * j] = pair.x;
      piece[2 * j + 1] = pair.y;
    }
    if (clamps) clamp_to_grid<kOperand>(piece, scale);
    store_codes<kOperand>(
        piece, scale, job.operands + int64_t{assignment.row} * job.packed_columns + column_of(i));
  }
}

template <Operand kSource, Operand kOperand>
const void* quantize_kernel_for(int thread_pieces) {
  return thread_pieces == 1 ? reinterpret_cast<const void*>(quantize<kSource, kOperand, 1>)
                            : reinterpret_cast<const void*>(
                                  quantize<kSource, kOperand, Preparation::kMostPlainPieces>);
}

template <Operand kSource>
const void* quantize_kernel_for(Operand operand, int thread_pieces) {
  return operand == Operand::Int8 ? quantize_kernel_for<kSource, Operand::Int8>(thread_pieces)
                                  : quantize_kernel_for<kSource, Operand::E4M3>(thread_pieces);
}

}  // namespace

const void* quantize_kernel(DType dtype, Operand operand, int thread_pieces) {
  return dtype == DType::BF16 ? quantize_kernel_for<Operand::BF16>(operand, thread_pieces)
                              : quantize_kernel_for<Operand::F16>(operand, thread_pieces);
}

}  // namespace sprat::cuda
