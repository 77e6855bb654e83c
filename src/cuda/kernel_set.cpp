#include "cuda/kernel_set.h"

#include <mutex>
#include <tuple>

#include "cuda/prepare.h"
#include "cuda/route_kernels.h"

namespace sprat::cuda {
namespace {

static_assert(SPRAT_FORMAT_COUNT == kFormats.size(), "update the count in CMakeLists.txt");

template <int... kIndices>
std::vector<Kernel> compiled_kernels(Family family, int format_index,
                                     std::integer_sequence<int, kIndices...> /*formats*/) {
  constexpr std::array kMma{&mma_kernels<kIndices>...};
  constexpr std::array kWgmma{&wgmma_kernels<kIndices>...};
  return (family == Family::Mma ? kMma : kWgmma).at(format_index)();
}

MatrixKernel load(const Kernel& compiled, const Gpu& gpu) {
  const bool is_mma = compiled.family == Family::Mma;
  MatrixKernel kernel{compiled,
                      {compiled.function, is_mma ? kPortableSharedBytes : kHopperSharedBytes}};
  if (is_mma) return kernel;
  kernel.clusters[1] = {.resident = gpu.multiprocessors * kernel.blocks_per_multiprocessor(),
                        .alone = gpu.multiprocessors};
  for (unsigned size = 2; size <= WgmmaSchedule::kMostSplits; ++size) {
    const auto count = [&](int shared_bytes) {
      return kernel.loaded.resident_clusters({.grid = {1, size},
                                              .block = {WgmmaSchedule::kThreads},
                                              .shared_bytes = shared_bytes,
                                              .cluster_blocks = size});
    };
    kernel.clusters.at(size) = {count(kernel.shared_budget()), count(kHopperSharedBytes)};
  }
  return kernel;
}

}  // namespace

int MatrixKernel::shared_budget() const {
  constexpr int kQuantizerBytes = 3 * kReservedSharedBytes;  // Of two blocks.
  if (family == Family::Mma) return kPortableSharedBytes;
  if (leaves_room_for_quantizer()) return kHopperSharedBytes - kQuantizerBytes;
  return (kHopperSharedBytes + kReservedSharedBytes) / blocks_per_multiprocessor() -
         kReservedSharedBytes;
}

const KernelSet& KernelSet::get(const Gpu& gpu, int format_index) {
  static std::mutex mutex;
  static std::map<std::tuple<int, bool, int>, KernelSet> sets;
  const std::scoped_lock lock(mutex);
  return sets.try_emplace({gpu.index, gpu.uses_wgmma, format_index}, gpu, format_index)
      .first->second;
}

KernelSet::KernelSet(const Gpu& gpu, int format_index)
    : reorder_directly(reorder_kernel(false), 0),
      reorder_staged(reorder_kernel(true), Preparation::kMostSharedBytes),
      sort_routes(Sorting::kernel(), 0),
      activate_rows(Activating::kernel(), 0),
      combine_routes(Combining::kernel(), 0) {
  load_kv_kernels();
  router_kernel(gpu.index);
  for (const Family family : {Family::Mma, Family::Wgmma}) {
    if (family == Family::Wgmma && !gpu.uses_wgmma) continue;
    for (const Kernel& kernel : compiled_kernels(
             family, format_index, std::make_integer_sequence<int, kFormats.size()>{})) {
      matrix_kernels_.push_back(load(kernel, gpu));
      for (const DType dtype : {DType::F32, DType::F16, DType::BF16}) {
        prepare_kernels_.try_emplace({dtype, kernel.operand}, prepare_kernel(dtype, kernel.operand),
                                     Preparation::kMostSharedBytes);
        if (dtype == DType::F32 || size_of(kernel.operand) != 1) continue;
        for (const int pieces : {1, Preparation::kMostPlainPieces}) {
          quantize_kernels_.try_emplace({dtype, kernel.operand, pieces},
                                        quantize_kernel(dtype, kernel.operand, pieces), 0);
        }
      }
    }
  }
}

}  // namespace sprat::cuda
