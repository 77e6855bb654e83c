#include "core/column_plan.h"

#include <gtest/gtest.h>

#include <bit>
#include <numeric>

#include "core/sample_weight.h"

namespace sprat::core_test {
namespace {

std::vector<int32_t> natural_groups(Range columns, int64_t group_size) {
  std::vector<int32_t> groups;
  for (int64_t k = columns.begin; k < columns.end; ++k) {
    groups.push_back(static_cast<int32_t>(k / group_size));
  }
  return groups;
}

TEST(ColumnPlan, PutsEveryColumnOnceInARunOfItsGroup) {
  Dice dice(2);
  for (int trial = 0; trial < 500; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t width = dice.roll(1, 700);
    std::vector<int32_t> groups = natural_groups({0, width}, dice.pick({1, 7, 16, 48, 128, 999}));
    if (dice.flip()) dice.shuffle(groups);
    const Range columns = dice.flip() ? dice.range(width) : Range{0, width};
    groups = {groups.begin() + columns.begin, groups.begin() + columns.end};
    const RunLimits limits{dice.pick({16, 32}), dice.pick({32, 128}), dice.pick({16, 64, 256})};

    const ColumnPlan plan = plan_columns(groups, limits);
    ASSERT_EQ(plan.columns, columns.size());
    ASSERT_TRUE(std::has_single_bit(static_cast<unsigned>(plan.run_length)));
    ASSERT_EQ(plan.run_length, std::clamp(plan.run_length, limits.shortest, limits.longest));
    ASSERT_EQ(plan.packed_columns, plan.runs() * plan.run_length);
    ASSERT_EQ(plan.packed_columns % limits.alignment, 0);
    for (const int32_t group : plan.run_groups) ASSERT_GT(std::ranges::count(groups, group), 0);

    std::vector<int32_t> sources = plan.source_columns;
    if (plan.is_natural()) {
      ASSERT_GE(plan.packed_columns, plan.columns);
      sources.assign(plan.packed_columns, -1);
      std::iota(sources.begin(), sources.begin() + plan.columns, 0);
    }
    ASSERT_EQ(std::ssize(sources), plan.packed_columns);
    std::vector<int> uses(plan.columns);
    for (int64_t at = 0; at < plan.packed_columns; ++at) {
      if (sources[at] == -1) continue;
      ++uses.at(sources[at]);
      ASSERT_EQ(groups[sources[at]], plan.run_groups[at / plan.run_length]);
    }
    ASSERT_EQ(uses, std::vector<int>(plan.columns, 1));
  }
}

TEST(ColumnPlan, WastesNothingOnWholeGroups) {
  for (const auto& [group_size, run_length] :
       {std::pair{16, 16}, {48, 16}, {64, 64}, {128, 128}, {256, 128}}) {
    const ColumnPlan plan = plan_columns(natural_groups({0, 768}, group_size), {});
    EXPECT_TRUE(plan.is_natural());
    EXPECT_EQ(plan.run_length, run_length);
    EXPECT_EQ(plan.packed_columns, 768);
  }
}

TEST(ColumnPlan, WastesNothingOnActOrder) {
  std::vector<int32_t> groups = natural_groups({0, 1024}, 128);
  Dice(3).shuffle(groups);
  const ColumnPlan plan = plan_columns(groups, {});
  EXPECT_FALSE(plan.is_natural());
  EXPECT_EQ(plan.run_length, 128);
  EXPECT_EQ(plan.packed_columns, 1024);
}

TEST(ColumnPlan, KeepsNaturalOrderForACutThroughTheMiddleOfAGroup) {
  const ColumnPlan plan = plan_columns(natural_groups({576, 1152}, 128), {});
  EXPECT_TRUE(plan.is_natural());
  EXPECT_EQ(plan.packed_columns, 576);
}

}  // namespace
}  // namespace sprat::core_test
