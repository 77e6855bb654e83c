#pragma once

#include <vector>

#include "sprat/inspect.h"
#include "tools/inventory.h"

namespace sprat::tools {

/// What a layer would be on the first rank, found by building it from weights without values.
struct Preview {
  std::vector<KernelChoice> kernels;
  int64_t bytes = 0;
};

Preview preview_linear(const Matrix& matrix, const Json& config, const InspectOptions& options);

/// Throws for experts that `Moe` would refuse.
Preview preview_experts(const ExpertMatrices& layer, const Activation& activation,
                        const Json& config, const InspectOptions& options);

}  // namespace sprat::tools
