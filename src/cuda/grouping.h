#pragma once

// What the host knows of a call's groups without seeing its routes.

#include "cuda/plan.h"
#include "cuda/route_kernels.h"

namespace sprat::cuda {

/// The ways to group routes that the cost model chooses among. With a width of 1 they are not
/// sorted at all.
inline constexpr Grouping kGroupings[] = {{1},   {4},       {8},   {32},      {64},     {64, 32},
                                          {128}, {128, 32}, {256}, {256, 32}, {256, 64}};

/// One list of groups: its bound, and its expected size under uniform routing.
struct GroupList {
  int width = 0;
  int most = 0;  ///< 0 if there is no such list.
  int expected = 0;
  int expected_experts = 0;

  Demand demand(Operand operand) const {
    return {width, operand, expected, most, expected_experts};
  }
};

struct GroupLists {
  GroupLists() = default;
  /// `route_share` is as in `MoeOptions`.
  GroupLists(Grouping grouping, int routes, int experts, double route_share = 1);

  bool is_sorted() const { return wide.width > 1; }
  Grouping grouping() const { return {wide.width, narrow.width}; }

  GroupList wide;
  GroupList narrow;
  int slots = 0;  ///< At most.
};

/// The most slots that sorted routes can take.
constexpr int most_sorted_slots(int routes, int experts) {
  return routes + (kSlotAlignment - 1) * (routes < experts ? routes : experts);
}

}  // namespace sprat::cuda
