#pragma once

#include <array>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "cuda/gpu.h"
#include "cuda/kernel_table.h"
#include "cuda/runtime.h"
#include "cuda/wgmma_schedule.h"

namespace sprat::cuda {

/// How many clusters of some size a GPU holds. A cluster cannot span two groups of multiprocessors,
/// so some sizes leave many idle.
struct ClusterCounts {
  int resident = 0;
  int alone = 0;  ///< With a multiprocessor for each block.
};

struct MatrixKernel : Kernel {
  LoadedKernel loaded;
  /// By size; for wgmma kernels.
  std::array<ClusterCounts, WgmmaSchedule::kMostSplits + 1> clusters{};

  /// The most shared memory that a block may use.
  int shared_budget() const;
  /// For wgmma kernels.
  int blocks_per_multiprocessor() const { return WgmmaSchedule::blocks_per_multiprocessor(tile); }
  bool leaves_room_for_quantizer() const { return WgmmaSchedule::registers(tile) == 128; }
};

/// Loads the FP8 cache's kernels on the current device, so that its first call does not have to.
void load_kv_kernels();

/// The router's kernel on a device. It is loaded on first use, and with every `KernelSet`.
const LoadedKernel& router_kernel(int device);

/// Every kernel that a weight of one format can need, loaded on one GPU.
class KernelSet {
 public:
  /// Loads the set on first use. `gpu` is the current device.
  static const KernelSet& get(const Gpu& gpu, int format_index);

  KernelSet(const Gpu& gpu, int format_index);

  const std::vector<MatrixKernel>& matrix_kernels() const { return matrix_kernels_; }
  const LoadedKernel& prepare(DType dtype, Operand operand) const {
    return prepare_kernels_.at({dtype, operand});
  }
  const LoadedKernel& quantize(DType dtype, Operand operand, int thread_pieces) const {
    return quantize_kernels_.at({dtype, operand, thread_pieces});
  }

  const LoadedKernel reorder_directly;
  const LoadedKernel reorder_staged;
  const LoadedKernel sort_routes;
  const LoadedKernel activate_rows;
  const LoadedKernel combine_routes;

 private:
  std::vector<MatrixKernel> matrix_kernels_;
  std::map<std::pair<DType, Operand>, LoadedKernel> prepare_kernels_;
  std::map<std::tuple<DType, Operand, int>, LoadedKernel> quantize_kernels_;
};

}  // namespace sprat::cuda
