#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace sprat::hybrid {

/// Two experts that change places.
struct Swap {
  int32_t to_gpu = 0;
  int32_t to_cpu = 0;
  int64_t gain = 0;  ///< In routes.
};

/// Pairs the busiest experts of `on_cpu` with the idlest of `on_gpu`, for as long as the difference
/// in their routes is more than chance would give. The best swap comes first.
std::vector<Swap> choose_swaps(std::span<const int32_t> on_gpu, std::span<const int32_t> on_cpu,
                               std::span<const int64_t> routes);

}  // namespace sprat::hybrid
