#include "cuda/device/preparation.cuh"

namespace sprat::cuda {
namespace {

/// A linear layer's table is read like a weight. An expert's has to wait for the routes.
template <class Read>
SPRAT_DEVICE void read_order_and_wait(const Preparation& job, Read read) {
  release_next_kernel();
  fetch_arguments(job);
  if (job.routes.ids == nullptr) read(job.source_columns);
  wait_for_previous_kernel();
}

/// The grid is (stretch of the row, job), and a thread takes two columns. It needs no shared
/// memory, so it fits beside the products before and after it.
__global__ void __maxnreg__(24) reorder_directly(const __grid_constant__ Preparation job) {
  const unsigned pair = blockIdx.x * blockDim.x + threadIdx.x;
  int2 columns{};
  const auto read_order = [&](const int32_t* order) {
    columns = reinterpret_cast<const int2*>(order)[pair];
  };
  read_order_and_wait(job, read_order);
  const Assignment assignment(job, blockIdx.y);
  if (assignment.image_offset < 0) return;
  if (job.routes.ids != nullptr) read_order(assignment.own(job.source_columns));
  const auto* row = reinterpret_cast<const uint16_t*>(job.source + assignment.source_row *
                                                                       job.source_stride_bytes);
  const auto at = [&](int column) -> uint32_t { return column < 0 ? 0 : row[column]; };
  reinterpret_cast<uint32_t*>(
      job.operands)[int64_t{assignment.row} * job.packed_columns / 2 + pair] =
      at(columns.x) | at(columns.y) << 16;
}

/// A block takes turns at the jobs with the others. It copies each row to shared memory, and keeps
/// the table, which is twice as large, in registers.
__global__ void __maxnreg__(64) reorder_staged(const __grid_constant__ Preparation job) {
  constexpr int kVectors = Preparation::kReorderedColumns * sizeof(uint16_t) / sizeof(uint4);
  constexpr int kVectorColumns = Preparation::kReorderedColumns / kVectors;
  extern __shared__ uint4 staged_row[];
  auto* row = reinterpret_cast<uint16_t*>(staged_row);
  const auto vector_of = [](int i) { return static_cast<int>(i * blockDim.x + threadIdx.x); };

  // Two columns to a word. Padding reads a zero that follows the row.
  uint32_t sources[kVectors][kPieceWords] = {};
  const auto read_order = [&](const int32_t* order) {
    const auto both = [&](unsigned low, unsigned high) {
      return min(low, static_cast<unsigned>(job.columns)) |
             min(high, static_cast<unsigned>(job.columns)) << 16;
    };
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (vector_of(i) * kVectorColumns >= job.packed_columns) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 columns = reinterpret_cast<const uint4*>(order)[2 * vector_of(i) + half];
        sources[i][2 * half] = both(columns.x, columns.y);
        sources[i][2 * half + 1] = both(columns.z, columns.w);
      }
    }
  };
  if (threadIdx.x == 0) row[job.columns] = 0;
  read_order_and_wait(job, read_order);

#pragma unroll 1
  for (unsigned index = blockIdx.x; index < job.jobs; index += gridDim.x) {
    const Assignment assignment(job, index);
    if (assignment.image_offset < 0) continue;
    const auto* from = reinterpret_cast<const uint4*>(job.source + assignment.source_row *
                                                                       job.source_stride_bytes);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      copy_async_if(vector_of(i) * kVectorColumns < job.columns,
                    shared_address(staged_row + vector_of(i)), from + vector_of(i));
    }
    commit_copies();
    if (job.routes.ids != nullptr) read_order(assignment.own(job.source_columns));
    wait_for_copies<0>();
    __syncthreads();
    std::byte* to = job.operands + int64_t{assignment.row} * job.packed_columns * sizeof(uint16_t);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const auto word = [&](int j) -> uint32_t {
        return row[sources[i][j] & 0xFFFF] | uint32_t{row[sources[i][j] >> 16]} << 16;
      };
      store_if(vector_of(i) * kVectorColumns < job.packed_columns,
               to + vector_of(i) * sizeof(uint4), uint4{word(0), word(1), word(2), word(3)});
    }
    __syncthreads();
  }
}

}  // namespace

const void* reorder_kernel(bool stages_row) {
  return reinterpret_cast<const void*>(stages_row ? reorder_staged : reorder_directly);
}

}  // namespace sprat::cuda
