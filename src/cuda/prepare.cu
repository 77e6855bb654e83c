#include "cuda/device/pairs.cuh"
#include "cuda/device/preparation.cuh"

namespace sprat::cuda {
namespace {

/// The range of some inputs, which always includes 0.
struct Extent {
  float lowest = 0;
  float highest = 0;

  SPRAT_DEVICE void include(float low, float high) {
    lowest = fminf(lowest, low);
    highest = fmaxf(highest, high);
  }

  SPRAT_DEVICE void include(const Piece& piece) {
#pragma unroll
    for (const float value : piece) include(value, value);
  }

  /// Merges the extents of each aligned run of `lanes` lanes. The whole warp calls it.
  SPRAT_DEVICE void merge_lanes(int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      include(__shfl_xor_sync(~0U, lowest, distance), __shfl_xor_sync(~0U, highest, distance));
    }
  }

  SPRAT_DEVICE void merge_block() {
    __shared__ float2 of_warp[Preparation::kMostThreads / kWarpLanes];
    merge_lanes(kWarpLanes);
    const unsigned lane = threadIdx.x % kWarpLanes;
    if (lane == 0) of_warp[threadIdx.x / kWarpLanes] = {lowest, highest};
    __syncthreads();
    if (lane < blockDim.x / kWarpLanes) include(of_warp[lane].x, of_warp[lane].y);
    merge_lanes(kWarpLanes);
  }
};

/// One token's inputs, of type `T`, times their input scales.
template <class T>
class Row {
 public:
  SPRAT_DEVICE Row(const Preparation& job, const Assignment& assignment)
      : values_(reinterpret_cast<const T*>(job.source +
                                           assignment.source_row * job.source_stride_bytes)),
        scales_(assignment.own(job.input_scales)),
        sources_(assignment.own(job.source_columns)),
        factor_(assignment.factor),
        columns_(job.columns),
        packed_columns_(job.packed_columns) {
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

  /// The input at a packed column, or -1.
  SPRAT_DEVICE int source_column(int packed) const {
    return sources_ == nullptr ? packed : sources_[packed];
  }

  /// Columns outside the row are 0.
  SPRAT_DEVICE float at(unsigned column) const {
    if (column >= columns_) return 0;
    const float value = __fmul_rn(static_cast<float>(values_[column]), factor_);
    return scales_ == nullptr ? value : __fmul_rn(value, scales_[column]);
  }

  /// The packed columns from `first`. Any past the last are 0.
  SPRAT_DEVICE void load(int first, Piece& piece) const {
    if (sources_ == nullptr && scales_ == nullptr && first + kPieceColumns <= columns_ &&
        is_aligned(values_)) {
#pragma unroll
      for (int i = 0; i < kPieceColumns; i += kVectorColumns) {
        const uint4 vector = *reinterpret_cast<const uint4*>(values_ + first + i);
#pragma unroll
        for (int j = 0; j < kVectorColumns; ++j) {
          piece[i + j] =
              __fmul_rn(static_cast<float>(reinterpret_cast<const T*>(&vector)[j]), factor_);
        }
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPieceColumns; i += 4) {
      const int4 columns = source_columns(first + i);
      piece[i] = at(columns.x);
      piece[i + 1] = at(columns.y);
      piece[i + 2] = at(columns.z);
      piece[i + 3] = at(columns.w);
    }
  }

 private:
  static constexpr int kVectorColumns = sizeof(uint4) / sizeof(T);

  static SPRAT_DEVICE bool is_aligned(const T* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % sizeof(uint4) == 0;
  }

  SPRAT_DEVICE int4 source_columns(int first) const {
    if (sources_ == nullptr || first >= packed_columns_) {
      return {first, first + 1, first + 2, first + 3};
    }
    return *reinterpret_cast<const int4*>(sources_ + first);
  }

  const T* values_;
  const float* scales_;
  const int32_t* sources_;
  float factor_;
  unsigned columns_;
  int packed_columns_;
};

template <Operand kOperand>
SPRAT_DEVICE void store_values(const Piece& piece, std::byte* out) {
  const auto word = [&](int i) {
    return Pair<kOperand>::from_floats(piece[2 * i], piece[2 * i + 1]);
  };
  reinterpret_cast<uint4*>(out)[0] = {word(0), word(1), word(2), word(3)};
  reinterpret_cast<uint4*>(out)[1] = {word(4), word(5), word(6), word(7)};
}

/// A block's work on its token. A thread takes the same piece of each stretch of the row.
template <class T, Operand kOperand>
class Token {
 public:
  SPRAT_DEVICE Token(const Preparation& job, const Assignment& assignment)
      : job_(job), row_(job, assignment), out_row_(assignment.row) {
    if (job.stored_grid != nullptr) stored_grid_ = *assignment.own(job.stored_grid);
  }

  SPRAT_DEVICE void prepare() {
    const int stretch = blockDim.x * kPieceColumns;
    const int own = threadIdx.x * kPieceColumns;
    // The first stretch is left in registers, and for most rows there is no other.
    const int last = needs_extent() ? (job_.packed_columns - 1) / stretch * stretch : 0;
    Piece piece;
    Extent extent;
#pragma unroll 1
    for (int first = last; first >= 0; first -= stretch) {
      row_.load(first + own, piece);
      if (needs_extent()) extent.include(piece);
    }
    if (needs_extent()) extent.merge_block();
    const InputGrid token_grid = grid_of_token(extent);
    if (has_scattered_groups()) store_scattered_grids();

    float poison = 0;  // Becomes NaN if any input is not finite.
#pragma unroll 1
    for (int first = 0;;) {
#pragma unroll
      for (const float value : piece) poison = fmaf(value, 0, poison);
      convert(first + own, token_grid, piece);
      first += stretch;
      if (first >= job_.packed_columns) break;
      row_.load(first + own, piece);
    }
    const bool is_poisoned = __syncthreads_or(is_nan(poison)) != 0;
    if (threadIdx.x == 0) job_.token_scales[out_row_] = is_poisoned ? NAN : token_grid.scale;
  }

 private:
  static constexpr bool kIsNarrow = size_of(kOperand) == 1;

  SPRAT_DEVICE bool rounds() const { return kIsNarrow || job_.rounding.is_quantized(); }
  SPRAT_DEVICE bool rounds_groups() const {
    return rounds() && job_.rounding.scaling == InputFormat::Scaling::PerGroup;
  }
  SPRAT_DEVICE bool has_scattered_groups() const {
    return !kIsNarrow && rounds_groups() && job_.group_lanes == 0;
  }
  SPRAT_DEVICE bool needs_extent() const {
    return job_.fits_range || (rounds() && job_.rounding.scaling == InputFormat::Scaling::PerToken);
  }

  SPRAT_DEVICE InputGrid grid_of(Extent extent) const {
    return completed_grid(job_.rounding, stored_grid_, extent.lowest, extent.highest);
  }

  /// Where inputs are not rounded per token, only its scale matters.
  SPRAT_DEVICE InputGrid grid_of_token(Extent extent) const {
    if (rounds() && !rounds_groups()) return grid_of(extent);
    if (!job_.fits_range) return {1, 0};
    // The largest input lands in [2^13, 2^14), which leaves room for rounding to double it.
    const int exponent = (__float_as_int(fmaxf(extent.highest, -extent.lowest)) >> 23 & 0xFF) - 127;
    return {power_of_two(max(exponent - 13, -126)), 0};
  }

  SPRAT_DEVICE int64_t place_of_group(int column) const {
    return column / job_.rounding.group_size * job_.rows + out_row_;
  }

  SPRAT_DEVICE void store_scattered_grids() const {
    const int size = min(job_.rounding.group_size, job_.columns);
    for (int64_t first = int64_t{size} * threadIdx.x; first < job_.columns;
         first += int64_t{size} * blockDim.x) {
      Extent extent;
      for (int i = 0; i < size; ++i) extent.include(row_.at(first + i), row_.at(first + i));
      const InputGrid grid = grid_of(extent);
      job_.group_scales[place_of_group(first)] = grid.scale;
      if (job_.rounding.asymmetric) job_.group_zero_points[place_of_group(first)] = grid.zero_point;
    }
    __syncthreads();
  }

  SPRAT_DEVICE InputGrid scattered_grid(int packed_column) const {
    const int column = row_.source_column(packed_column);
    const int64_t place = place_of_group(min(max(column, 0), job_.columns - 1));
    return {job_.group_scales[place], job_.rounding.asymmetric ? job_.group_zero_points[place] : 0};
  }

  /// The whole warp calls this, past the end of the row too.
  SPRAT_DEVICE void convert(int first, InputGrid token_grid, Piece& piece) const {
    InputGrid grid = token_grid;
    if (rounds_groups() && !has_scattered_groups()) {
      Extent extent;
      extent.include(piece);
      extent.merge_lanes(job_.group_lanes);
      grid = grid_of(extent);
    }
    if (first >= job_.packed_columns) return;
    std::byte* out =
        job_.operands + (int64_t{out_row_} * job_.packed_columns + first) * size_of(kOperand);
    if constexpr (kIsNarrow) {
      if (rounds_groups() && threadIdx.x % job_.group_lanes == 0) {
        job_.group_scales[place_of_group(first)] = grid.scale;
      }
      clamp_to_grid<kOperand>(piece, grid.scale);
      store_codes<kOperand>(piece, grid.scale, out);
    } else {
      const float to_token = 1 / token_grid.scale;
      if (rounds()) {
#pragma unroll
        for (int i = 0; i < kPieceColumns; ++i) {
          if (has_scattered_groups()) grid = scattered_grid(first + i);
          const float code = round_input(job_.rounding.type, grid, piece[i]);
          piece[i] = rounds_groups() ? code * (grid.scale * to_token) : code;
        }
      } else {
#pragma unroll
        for (float& value : piece) value *= to_token;
      }
      store_values<kOperand>(piece, out);
    }
  }

  const Preparation& job_;
  Row<T> row_;
  int out_row_;
  StoredGrid stored_grid_{1, 0};
};

template <class T, Operand kOperand>
__global__ void __maxnreg__(56) prepare(const __grid_constant__ Preparation job) {
  release_next_kernel();
  wait_for_previous_kernel();
  const Assignment assignment(job, blockIdx.x);
  if (assignment.image_offset >= 0) Token<T, kOperand>(job, assignment).prepare();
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
