#include "core/column_plan.h"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.h"

namespace sprat {
namespace {

/// A run's scale and zero point cost about as much as this many columns.
constexpr int64_t kColumnsPerRunOverhead = 6;
/// Reordering the input is a pass of its own, worth about a quarter of the product at few tokens.
constexpr int64_t kGatherCostDivisor = 4;

ColumnPlan lay_out(std::span<const int32_t> column_groups, std::span<const int32_t> sorted_columns,
                   int run_length, int alignment) {
  ColumnPlan plan;
  plan.columns = std::ssize(column_groups);
  plan.run_length = run_length;
  std::vector<int32_t>& sources = plan.source_columns;
  bool natural = true;
  for (const int32_t column : sorted_columns) {
    const int32_t group = column_groups[column];
    if (std::ssize(sources) == plan.runs() * run_length || plan.run_groups.back() != group) {
      sources.resize(plan.runs() * run_length, -1);
      plan.run_groups.push_back(group);
    }
    natural &= column == std::ssize(sources);
    sources.push_back(column);
  }
  plan.packed_columns = round_up(plan.runs() * run_length, alignment);
  plan.run_groups.resize(plan.packed_columns / run_length, plan.run_groups.back());
  sources.resize(natural ? 0 : plan.packed_columns, -1);
  sources.shrink_to_fit();
  return plan;
}

int64_t cost_of(const ColumnPlan& plan) {
  return plan.packed_columns + plan.runs() * kColumnsPerRunOverhead +
         (plan.is_natural() ? 0 : plan.columns / kGatherCostDivisor);
}

}  // namespace

ColumnPlan plan_columns(std::span<const int32_t> column_groups, RunLimits limits) {
  std::vector<int32_t> sorted_columns(column_groups.size());
  std::iota(sorted_columns.begin(), sorted_columns.end(), 0);
  if (!std::ranges::is_sorted(column_groups)) {
    std::ranges::stable_sort(sorted_columns, {}, [&](int32_t k) { return column_groups[k]; });
  }
  ColumnPlan best = lay_out(column_groups, sorted_columns, limits.longest, limits.alignment);
  for (int length = limits.longest / 2; length >= limits.shortest; length /= 2) {
    ColumnPlan plan = lay_out(column_groups, sorted_columns, length, limits.alignment);
    if (cost_of(plan) < cost_of(best)) best = std::move(plan);
  }
  return best;
}

}  // namespace sprat
