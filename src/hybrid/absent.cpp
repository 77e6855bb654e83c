// Hybrid layers in a build without CUDA.

#include "cuda/backend.h"
#include "hybrid/backend.h"

namespace sprat::hybrid {

std::unique_ptr<Layer> pack_experts(
    std::span<const Expert> /*experts*/, const MoeOptions& options, const PackContext& /*context*/,
    std::shared_ptr<Deferral> /*deferral*/) {  // NOLINT(performance-unnecessary-value-param)
  cuda::refuse_without_cuda(options.device.index);
}

int64_t experts_that_fit(std::span<const ExpertLayerSize> /*layers*/, int device, size_t /*bytes*/,
                         int64_t /*tokens*/, int64_t /*top_k*/) {
  cuda::refuse_without_cuda(device);
}

}  // namespace sprat::hybrid
