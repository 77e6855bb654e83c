#include "cuda/grouping.h"

#include <algorithm>
#include <cmath>

namespace sprat::cuda {

GroupLists::GroupLists(Grouping grouping, int routes, int experts, double route_share)
    : wide{.width = grouping.wide_slots}, narrow{.width = grouping.narrow_slots} {
  // An expert's count is close to Poisson, and nearly always within five deviations.
  const double mean = route_share * routes / experts;
  const double reach = 5 * std::sqrt(mean) + 2;
  double total = 0;
  double wide_groups = 0;
  double wide_experts = 0;
  double narrow_groups = 0;
  double odds = 1;
  for (int count = static_cast<int>(std::max(mean - reach, 0.0)); count < mean + reach; ++count) {
    const Grouping::Counts cut = grouping.cut(count);
    total += odds;
    wide_groups += odds * cut.wide;
    wide_experts += odds * std::min(cut.wide, 1);
    narrow_groups += odds * cut.narrow;
    odds *= mean / (count + 1);
  }
  const auto over_experts = [&](double sum) {
    return std::max(1, static_cast<int>(std::lround(sum / total * experts)));
  };
  const int touched = std::min(routes, experts);
  wide.most = std::min(routes, routes / wide.width + touched);
  wide.expected = over_experts(wide_groups);
  // Unsorted routes of one expert run too far apart to share its weights in L2.
  wide.expected_experts = is_sorted() ? over_experts(wide_experts) : wide.expected;
  if (narrow.width != 0) {
    narrow.most = touched;
    narrow.expected = narrow.expected_experts = over_experts(narrow_groups);
  }
  slots = is_sorted() ? most_sorted_slots(routes, experts) : routes * kSlotAlignment;
}

}  // namespace sprat::cuda
