#include "cuda/prepare_launch.h"

#include <algorithm>
#include <bit>

namespace sprat::cuda {
namespace {

bool only_rounds(const Preparation& job, DType dtype, Operand operand) {
  return size_of(operand) == 1 && dtype != DType::F32 && job.source_columns == nullptr &&
         job.input_scales == nullptr && job.routes.weights == nullptr &&
         job.columns % Preparation::kPieceColumns == 0 &&
         job.packed_columns <= Preparation::kMostPlainColumns;
}

bool only_reorders(const Preparation& job, InputPath path) {
  return path.keeps_values && job.source_columns != nullptr &&
         job.packed_columns <= Preparation::kMostThreads * Preparation::kReorderedColumns;
}

/// One piece a thread has the least latency, and more keep more loads in flight.
int quantizer_pieces(const Gpu& gpu, const Preparation& job) {
  const int pieces = job.packed_columns / Preparation::kPieceColumns;
  const int64_t resident = int64_t{gpu.threads_per_multiprocessor} * gpu.multiprocessors;
  const bool is_small =
      pieces <= Preparation::kMostThreads && int64_t{job.jobs} * pieces <= resident;
  return is_small ? 1 : Preparation::kMostPlainPieces;
}

/// A row takes whole warps, or a power of two of a warp's lanes.
LoadedKernel::Shape quantizer_shape(const Preparation& job, int thread_pieces) {
  constexpr unsigned kLeastThreads = 128;
  const int pieces = job.packed_columns / Preparation::kPieceColumns;
  const unsigned wanted = ceil_div(pieces, thread_pieces);
  if (wanted > kWarpLanes)
    return {.grid = {static_cast<unsigned>(job.jobs)}, .block = {round_up(wanted, kWarpLanes)}};
  const unsigned lanes = std::max<unsigned>(std::bit_ceil(wanted), Preparation::kChunkLanes);
  const unsigned rows = kLeastThreads / lanes;
  return {.grid = {ceil_div<unsigned>(job.jobs, rows)}, .block = {lanes, rows}};
}

void launch_reordering(const Gpu& gpu, const KernelSet& kernels, const Preparation& job,
                       Stream stream) {
  // For each multiprocessor. Every one is a request to L2.
  constexpr int64_t kMostDirectInputs = 256;
  constexpr unsigned kDirectThreads = 64;  // A block takes one chunk of a quantized weight.
  const auto jobs = static_cast<unsigned>(job.jobs);
  if (int64_t{jobs} * job.packed_columns <= kMostDirectInputs * gpu.multiprocessors) {
    return kernels.reorder_directly.launch(
        {.grid = {job.packed_columns / (2 * kDirectThreads), jobs}, .block = {kDirectThreads}},
        stream, job);
  }
  const unsigned threads =
      round_up(ceil_div(job.packed_columns, Preparation::kReorderedColumns), kWarpLanes);
  const unsigned resident = Preparation::kMostThreads / threads * gpu.multiprocessors;
  kernels.reorder_staged.launch({.grid = {std::min(jobs, resident)},
                                 .block = {threads},
                                 .shared_bytes = 2 * job.columns + kPieceBytes},
                                stream, job);
}

}  // namespace

bool launch_preparation(const Gpu& gpu, const KernelSet& kernels, const Preparation& job,
                        const ConstMatrixView& x, InputPath path, Stream stream) {
  const bool is_aligned = has_whole_rows(x, kPieceBytes);
  if (is_aligned && only_rounds(job, x.dtype, path.operand)) {
    const int pieces = quantizer_pieces(gpu, job);
    kernels.quantize(x.dtype, path.operand, pieces)
        .launch(quantizer_shape(job, pieces), stream, job);
    return job.rounding.scaling != InputFormat::Scaling::PerGroup;
  }
  if (is_aligned && only_reorders(job, path)) {
    launch_reordering(gpu, kernels, job, stream);
    return false;
  }
  const int threads =
      std::min(round_up(job.packed_columns / Preparation::kPieceColumns, kWarpLanes),
               Preparation::kMostThreads);
  kernels.prepare(x.dtype, path.operand)
      .launch({.grid = {static_cast<unsigned>(job.jobs)},
               .block = {static_cast<unsigned>(threads)},
               .shared_bytes = job.stages_row ? job.columns * size_of(x.dtype) : 0},
              stream, job);
  return true;
}

}  // namespace sprat::cuda
