#include <algorithm>

#include "cuda/expert_images.h"
#include "hybrid/backend.h"
#include "hybrid/kind.h"

namespace sprat::hybrid {

int64_t experts_that_fit(std::span<const ExpertLayerSize> layers, int device, size_t bytes,
                         int64_t tokens, int64_t top_k) {
  const cuda::DeviceGuard guard(cuda::Gpu::open(device).index);
  std::vector<size_t> expert_bytes;
  size_t plain_workspace = 0;
  size_t hybrid_workspace = 0;
  int64_t count = 0;
  for (const auto& [largest, experts, activation] : layers) {
    const ExpertRecord record(largest, cuda::interleaves({&largest, 1}));
    // With every expert on both devices, its workspace is enough for any placement.
    const Kind kind(record.format, {0, experts}, {0, experts}, experts,
                    {.device = Device::cuda(device), .activation = activation});
    const PassSpace space({&kind, 1}, std::min(tokens, kMostStreamedTokens), top_k, true);
    plain_workspace = std::max(plain_workspace, kind.resident->workspace_bytes(tokens, top_k));
    hybrid_workspace = std::max(hybrid_workspace, space.bytes);
    expert_bytes.push_back(record.format.image_bytes());
    count = std::max(count, experts);
  }
  const auto fits = [&](size_t workspace) {
    size_t needed = workspace;
    for (size_t layer = 0; layer < layers.size(); ++layer) {
      needed += expert_bytes[layer] * std::min(count, layers[layer].experts);
    }
    return needed <= bytes;
  };
  if (fits(plain_workspace)) return count;
  while (count > 0 && !fits(hybrid_workspace)) --count;
  return count;
}

}  // namespace sprat::hybrid
