#pragma once

// What the host knows of a call's groups without seeing its routes.

#include "cuda/plan.h"
#include "cuda/route_kernels.h"

namespace sprat::cuda {

/// The ways to group routes that the cost model chooses among. With one slot in a group, they are
/// not sorted at all.
inline constexpr Grouping kGroupings[] = {{1, 1},    {4, 4},    {8, 8},    {32, 16},  {64, 16},
                                          {128, 16}, {128, 64}, {192, 16}, {256, 16}, {256, 128}};

/// A list of groups: its bound, and what is expected of it under uniform routing.
struct GroupList {
  GroupList() = default;
  /// `route_share` is as in `MoeOptions`.
  GroupList(Grouping grouping, int routes, int experts, double route_share = 1);

  bool is_sorted() const { return grouping.most_slots > 1; }

  Demand demand(Operand operand) const {
    return {grouping.most_slots, operand,    expected,        most,
            expected_experts,    mean_slots, grouping.granule};
  }

  Grouping grouping;
  int most = 0;
  int expected = 0;
  int expected_experts = 0;
  int mean_slots = 0;  ///< In whole granules.
};

}  // namespace sprat::cuda
