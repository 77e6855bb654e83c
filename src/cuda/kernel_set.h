#pragma once

#include <array>
#include <map>
#include <utility>
#include <vector>

#include "cuda/gpu.h"
#include "cuda/kernel_table.h"
#include "cuda/product.h"
#include "cuda/runtime.h"

namespace sprat::cuda {

struct MatrixKernel : Kernel {
  LoadedKernel loaded;
  /// For wgmma kernels: how many clusters of each size run at once.
  std::array<int, WgmmaSchedule::kMostSplits + 1> resident_clusters{};

  /// The most shared memory that a block may use.
  int shared_budget() const;
};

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

 private:
  std::vector<MatrixKernel> matrix_kernels_;
  std::map<std::pair<DType, Operand>, LoadedKernel> prepare_kernels_;
};

}  // namespace sprat::cuda
