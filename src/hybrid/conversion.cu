#include "cuda/device/ptx.cuh"
#include "hybrid/share_converter.h"

namespace sprat::hybrid {
namespace {

template <Direction kDirection>
__global__ void __launch_bounds__(cuda::kPanelRows* Conversion::kBlockChunks)
    convert(const __grid_constant__ Conversion job) {
  cuda::wait_for_previous_kernel();
  cuda::release_next_kernel();
  const auto chunk = static_cast<int>(blockIdx.x * Conversion::kBlockChunks + threadIdx.y);
  if (chunk >= job.chunks) return;
  ShareConverter<kDirection>(job, static_cast<int>(blockIdx.z), static_cast<int>(blockIdx.y), chunk)
      .run(static_cast<int>(threadIdx.x));
}

}  // namespace

const void* Conversion::kernel(Direction direction) {
  return reinterpret_cast<const void*>(direction == Direction::ToGpu ? convert<Direction::ToGpu>
                                                                     : convert<Direction::ToCpu>);
}

}  // namespace sprat::hybrid
