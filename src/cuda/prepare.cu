#include <cuda_fp8.h>

#include "core/input_rounding.h"
#include "cuda/device/pairs.cuh"
#include "cuda/prepare.h"

namespace sprat::cuda {
namespace {

constexpr int kPieceColumns = Preparation::kPieceColumns;
using Piece = float[kPieceColumns];

/// The range of some inputs, which always includes 0.
struct Extent {
  float lowest = 0;
  float highest = 0;

  SPRAT_DEVICE void include(float value) {
    lowest = fminf(lowest, value);
    highest = fmaxf(highest, value);
  }

  SPRAT_DEVICE void include(Extent other) {
    lowest = fminf(lowest, other.lowest);
    highest = fmaxf(highest, other.highest);
  }

  /// Merges the extents of each aligned run of `lanes` lanes. The whole warp calls it.
  SPRAT_DEVICE void merge_lanes(int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      include({__shfl_xor_sync(~0U, lowest, distance), __shfl_xor_sync(~0U, highest, distance)});
    }
  }

  SPRAT_DEVICE void merge_block() {
    __shared__ float2 of_warp[Preparation::kMostThreads / kWarpLanes];
    merge_lanes(kWarpLanes);
    const unsigned lane = threadIdx.x % kWarpLanes;
    if (lane == 0) of_warp[threadIdx.x / kWarpLanes] = {lowest, highest};
    __syncthreads();
    if (lane < blockDim.x / kWarpLanes) include({of_warp[lane].x, of_warp[lane].y});
    merge_lanes(kWarpLanes);
  }
};

/// One token's inputs, of type `T`, times their input scales.
template <class T>
class Row {
 public:
  SPRAT_DEVICE explicit Row(const Preparation& job)
      : values_(reinterpret_cast<const T*>(job.source + blockIdx.x * job.source_stride_bytes)),
        scales_(job.input_scales) {
    if (!job.stages_row) return;
    extern __shared__ uint4 staged_row[];
    const int pieces = is_aligned(values_) ? job.columns / kVectorColumns : 0;
    for (int i = threadIdx.x; i < pieces; i += blockDim.x) {
      staged_row[i] = reinterpret_cast<const uint4*>(values_)[i];
    }
    for (int i = pieces * kVectorColumns + threadIdx.x; i < job.columns; i += blockDim.x) {
      reinterpret_cast<T*>(staged_row)[i] = values_[i];
    }
    values_ = reinterpret_cast<const T*>(staged_row);
    __syncthreads();
  }

  /// Column -1 is 0.
  SPRAT_DEVICE float at(int column) const {
    if (column < 0) return 0;
    const auto value = static_cast<float>(values_[column]);
    return scales_ == nullptr ? value : __fmul_rn(value, scales_[column]);
  }

  /// Columns from `first`; those from `end` on are 0.
  SPRAT_DEVICE void load(int first, int end, Piece& piece) const {
    if (first + kPieceColumns > end || !is_aligned(values_ + first) || scales_ != nullptr) {
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) piece[i] = at(first + i < end ? first + i : -1);
      return;
    }
#pragma unroll
    for (int i = 0; i < kPieceColumns; i += kVectorColumns) {
      const uint4 vector = *reinterpret_cast<const uint4*>(values_ + first + i);
#pragma unroll
      for (int j = 0; j < kVectorColumns; ++j) {
        piece[i + j] = static_cast<float>(reinterpret_cast<const T*>(&vector)[j]);
      }
    }
  }

  /// Of every `stride`th piece from column `first` to `end`.
  SPRAT_DEVICE Extent extent(int first, int end, int stride) const {
    Extent extent;
    for (; first < end; first += stride * kPieceColumns) {
      Piece piece;
      load(first, end, piece);
#pragma unroll
      for (const float value : piece) extent.include(value);
    }
    return extent;
  }

 private:
  static constexpr int kVectorColumns = sizeof(uint4) / sizeof(T);

  static SPRAT_DEVICE bool is_aligned(const T* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % sizeof(uint4) == 0;
  }

  const T* values_;
  const float* scales_;
};

SPRAT_DEVICE bool rounds_groups(const Preparation& job) {
  return job.rounding.is_quantized() && job.rounding.scaling == InputFormat::Scaling::PerGroup;
}

SPRAT_DEVICE InputGrid group_grid(const Preparation& job, int column) {
  const int64_t at = max(column, 0) / job.rounding.group_size * job.padded_tokens + blockIdx.x;
  return {job.group_scales[at], job.rounding.asymmetric ? job.group_zero_points[at] : 0};
}

/// Stores the grid of each group, and returns the extent of the groups that this thread saw.
template <class T>
SPRAT_DEVICE Extent find_group_grids(const Preparation& job, const Row<T>& row) {
  const int size = min(job.rounding.group_size, job.columns);
  const int groups = ceil_div(job.columns, size);
  const int lanes = 1 << (31 - __clz(min(ceil_div(size, kPieceColumns), kWarpLanes)));
  const int lane = threadIdx.x % lanes;
  Extent seen;
  for (int first_group = 0; first_group < groups; first_group += blockDim.x / lanes) {
    const int group = min(first_group + static_cast<int>(threadIdx.x) / lanes, groups);
    Extent extent = row.extent(group * size + lane * kPieceColumns,
                               min((group + 1) * size, job.columns), lanes);
    extent.merge_lanes(lanes);
    seen.include(extent);
    if (lane != 0 || group == groups) continue;
    const InputGrid grid = input_grid(job.rounding, extent.lowest, extent.highest);
    job.group_scales[group * job.padded_tokens + blockIdx.x] = grid.scale;
    if (job.rounding.asymmetric) {
      job.group_zero_points[group * job.padded_tokens + blockIdx.x] = grid.zero_point;
    }
  }
  return seen;
}

/// The token's grid; where inputs are not rounded per token, only its scale matters.
template <class T>
SPRAT_DEVICE InputGrid find_token_grid(const Preparation& job, const Row<T>& row) {
  const bool rounds_token = job.rounding.is_quantized() && !rounds_groups(job);
  const bool needs_extent =
      job.fits_range || (rounds_token && job.rounding.scaling != InputFormat::Scaling::Static);
  Extent extent;
  if (rounds_groups(job)) {
    extent = find_group_grids(job, row);
    __syncthreads();
  } else if (needs_extent) {
    extent = row.extent(threadIdx.x * kPieceColumns, job.columns, blockDim.x);
  }
  if (needs_extent) extent.merge_block();
  if (rounds_token) return input_grid(job.rounding, extent.lowest, extent.highest);
  if (!job.fits_range) return {1, 0};
  // The largest input lands in [2^13, 2^14), which leaves room for rounding to double it.
  const int exponent = (__float_as_int(fmaxf(extent.highest, -extent.lowest)) >> 23 & 0xFF) - 127;
  return {power_of_two(max(exponent - 13, -126)), 0};
}

/// One input as the number that its operand will hold. `to_token` is 1 / the token's scale.
template <Operand kOperand>
SPRAT_DEVICE float operand_value(const Preparation& job, InputGrid grid, float to_token,
                                 float input) {
  if constexpr (kOperand == Operand::E4M3) {
    return input_steps(grid, input);  // The conversion rounds and saturates as `round_input` does.
  } else if constexpr (kOperand == Operand::Int8) {
    return round_input(InputFormat::Type::Int8, {grid.scale, 0}, input);
  } else {
    if (!job.rounding.is_quantized()) return input * to_token;
    const float code = round_input(job.rounding.type, grid, input);
    return rounds_groups(job) ? code * (grid.scale * to_token) : code;
  }
}

template <Operand kOperand>
SPRAT_DEVICE void store_piece(const Piece& piece, std::byte* out) {
  uint32_t words[kPieceColumns * size_of(kOperand) / 4];
#pragma unroll
  for (int i = 0; i < sizeof(words) / 4; ++i) {
    if constexpr (size_of(kOperand) == 2) {
      words[i] = Pair<kOperand>::from_floats(piece[2 * i], piece[2 * i + 1]);
    } else {
      // The order of 8-bit codes in layout.h.
      const float4 four{piece[2 * i], piece[2 * i + 8], piece[2 * i + 1], piece[2 * i + 9]};
      if constexpr (kOperand == Operand::E4M3) {
        words[i] = __nv_fp8x4_e4m3(four).__x;
      } else {
        words[i] = bits_as<uint32_t>(make_char4(four.x, four.y, four.z, four.w));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(uint4); ++i) {
    reinterpret_cast<uint4*>(out)[i] = load_unaligned<uint4>(&words[i * kPieceWords]);
  }
}

template <class T, Operand kOperand>
__global__ void __launch_bounds__(Preparation::kMostThreads)
    prepare(const __grid_constant__ Preparation job) {
  release_next_kernel();
  wait_for_previous_kernel();
  const Row<T> row(job);
  const InputGrid token_grid = find_token_grid(job, row);
  const float to_token = 1 / token_grid.scale;
  const bool piece_shares_grid =
      !rounds_groups(job) ||
      (job.source_columns == nullptr && job.rounding.group_size % kPieceColumns == 0);
  std::byte* out = job.operands + int64_t{blockIdx.x} * job.packed_columns * size_of(kOperand);
  float poison = 0;  // Becomes NaN if any input is not finite.
  for (int first = threadIdx.x * kPieceColumns; first < job.packed_columns;
       first += blockDim.x * kPieceColumns) {
    Piece piece;
    if (job.source_columns == nullptr) {
      row.load(first, job.columns, piece);
    } else {
#pragma unroll
      for (int i = 0; i < kPieceColumns; i += 4) {
        const int4 sources = *reinterpret_cast<const int4*>(job.source_columns + first + i);
        piece[i] = row.at(sources.x);
        piece[i + 1] = row.at(sources.y);
        piece[i + 2] = row.at(sources.z);
        piece[i + 3] = row.at(sources.w);
      }
    }
    InputGrid grid = rounds_groups(job) ? group_grid(job, min(first, job.columns - 1)) : token_grid;
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) {
      if (size_of(kOperand) == 2 && !piece_shares_grid) {  // 8-bit operands always share.
        grid = group_grid(job, job.source_columns == nullptr ? min(first + i, job.columns - 1)
                                                             : job.source_columns[first + i]);
      }
      poison = fmaf(piece[i], 0, poison);
      piece[i] = operand_value<kOperand>(job, grid, to_token, piece[i]);
    }
    store_piece<kOperand>(piece, out + first * size_of(kOperand));
  }
  const bool is_poisoned = __syncthreads_or(is_nan(poison)) != 0;
  if (threadIdx.x == 0) job.token_scales[blockIdx.x] = is_poisoned ? NAN : token_grid.scale;
}

template <class T>
const void* prepare_kernel_for(Operand operand) {
  switch (operand) {
    case Operand::BF16: return reinterpret_cast<const void*>(prepare<T, Operand::BF16>);
    case Operand::F16: return reinterpret_cast<const void*>(prepare<T, Operand::F16>);
    case Operand::Int8: return reinterpret_cast<const void*>(prepare<T, Operand::Int8>);
    default: return reinterpret_cast<const void*>(prepare<T, Operand::E4M3>);
  }
}

}  // namespace

const void* prepare_kernel(DType dtype, Operand operand) {
  switch (dtype) {
    case DType::BF16: return prepare_kernel_for<__nv_bfloat16>(operand);
    case DType::F16: return prepare_kernel_for<__half>(operand);
    default: return prepare_kernel_for<float>(operand);
  }
}

}  // namespace sprat::cuda
