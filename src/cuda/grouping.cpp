#include "cuda/grouping.h"

#include <algorithm>
#include <cmath>

namespace sprat::cuda {

GroupList::GroupList(Grouping grouping, int routes, int experts, double route_share)
    : grouping(grouping), most(std::min(routes, routes / grouping.most_slots + experts)) {
  // An expert's count is close to Poisson, and nearly always within five deviations.
  const double mean = route_share * routes / experts;
  const double reach = 5 * std::sqrt(mean) + 2;
  double total = 0;
  double groups = 0;
  double touched = 0;
  double slots = 0;
  double odds = 1;
  for (int count = static_cast<int>(std::max(mean - reach, 0.0)); count < mean + reach; ++count) {
    total += odds;
    groups += odds * grouping.groups(count);
    touched += odds * std::min(count, 1);
    slots += odds * round_up(count, grouping.granule);
    odds *= mean / (count + 1);
  }
  const auto rounded = [](double value) {
    return std::max(1, static_cast<int>(std::lround(value)));
  };
  expected = rounded(groups / total * experts);
  // Unsorted routes of one expert run too far apart to share its weights in L2.
  expected_experts = is_sorted() ? rounded(touched / total * experts) : expected;
  mean_slots = groups > 0 ? rounded(slots / groups) : grouping.granule;
}

}  // namespace sprat::cuda
