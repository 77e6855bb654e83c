#include "hybrid/placement.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace sprat::hybrid {
namespace {

/// The difference of two equally busy experts' counts has their sum as its variance.
constexpr double kLeastDeviations = 2;

}  // namespace

std::vector<Swap> choose_swaps(std::span<const int32_t> on_gpu, std::span<const int32_t> on_cpu,
                               std::span<const int64_t> routes) {
  const auto sorted = [&](std::span<const int32_t> listed, auto order) {
    std::vector experts(listed.begin(), listed.end());
    std::ranges::stable_sort(experts, order, [&](int32_t expert) { return routes[expert]; });
    return experts;
  };
  const std::vector<int32_t> idlest = sorted(on_gpu, std::less());
  const std::vector<int32_t> busiest = sorted(on_cpu, std::greater());
  std::vector<Swap> swaps;
  for (size_t i = 0; i < std::min(idlest.size(), busiest.size()); ++i) {
    const int64_t gain = routes[busiest[i]] - routes[idlest[i]];
    if (gain <= kLeastDeviations * std::sqrt(routes[busiest[i]] + routes[idlest[i]])) break;
    swaps.push_back({busiest[i], idlest[i], gain});
  }
  return swaps;
}

}  // namespace sprat::hybrid
