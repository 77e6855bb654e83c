// Which thread gets which panels, with threads and memory nodes that are only pretended.

#include "cpu/panel_queue.h"

#include <gmock/gmock.h>

#include <map>
#include <set>

#include "sprat/thread_pool.h"
#include "support/dice.h"

namespace sprat::test {
namespace {

/// A pass and a panel.
using Item = std::pair<int64_t, int64_t>;

/// What a lane is given from now on, up to `claims` times.
std::vector<Item> claim_items(cpu::PanelQueue& queue, int lane, int claims) {
  std::vector<Item> items;
  for (; claims > 0; --claims) {
    const std::optional<cpu::Stretch> stretch = queue.claim(lane);
    if (!stretch) break;
    for (int64_t panel = stretch->panels.begin; panel < stretch->panels.end; ++panel) {
      items.emplace_back(stretch->pass, panel);
    }
  }
  return items;
}

TEST(PanelQueue, GivesOutEachPanelOnceWhoeverAsks) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const cpu::PanelWork work{dice.roll(1, 9), dice.roll(1, 40), dice.roll(1, 9), dice.roll(2, 5)};
    const int threads = dice.roll(1, 12);
    const int nodes = dice.roll(1, 5);
    cpu::PanelQueue queue(work, threads, nodes);
    std::set<int> lanes;
    for (int task = 0; task < threads; ++task)
      lanes.insert(queue.join(task, dice.roll(0, nodes - 1)));
    ASSERT_EQ(lanes.size(), threads);

    std::vector<int> claims(work.passes * work.panels);
    while (!lanes.empty()) {
      const int lane = *std::next(lanes.begin(), dice.roll(0, std::ssize(lanes) - 1));
      const std::vector<Item> items = claim_items(queue, lane, 1);
      ASSERT_LE(items.size(), work.most_claimed);
      for (const auto& [pass, panel] : items) ++claims.at(pass * work.panels + panel);
      if (items.empty()) lanes.erase(lane);
    }
    EXPECT_THAT(claims, testing::Each(1));
  }
}

TEST(PanelQueue, SaysWhatAThreadReadsNext) {
  cpu::PanelQueue queue({.passes = 4, .panels = 2}, 2, 1);
  std::vector<Item> next;
  for (int claim = 0; claim < 4; ++claim) {
    const cpu::Stretch stretch = *queue.claim(1);
    next.emplace_back(stretch.next_pass, stretch.next_panel);
  }
  EXPECT_THAT(next, testing::ElementsAre(Item{2, 1}, Item{3, 0}, Item{3, 1}, Item{3, 1}));
  EXPECT_THAT(claim_items(queue, 1, 2), testing::ElementsAre(Item{1, 0}, Item{1, 1}));
}

TEST(PanelQueue, ANodeComputesItsSliceOfEveryPassBeforeAnyOther) {
  constexpr int kPasses = 8;
  cpu::PanelQueue queue({.passes = kPasses, .panels = 12}, 6, 3);
  std::map<int, int> lane_on_node;
  for (const int node : {2, 0, 2, 1, 1, 0}) lane_on_node[node] = queue.join(0, node);
  for (const auto& [node, lane] : lane_on_node) {
    std::vector<Item> slice(kPasses * 4);
    for (int item = 0; item < kPasses * 4; ++item) slice[item] = {item / 4, 4 * node + item % 4};
    EXPECT_THAT(claim_items(queue, lane, kPasses * 4), testing::UnorderedElementsAreArray(slice));
  }
}

TEST(PanelQueue, SharesPanelsAmongRealThreads) {
  ThreadPool pool({.threads = 5});
  for (int run = 1; run < 300; ++run) {
    const cpu::PanelWork work{run % 7 + 1, run, run % 3 + 1};
    std::vector<int> claims(work.passes * work.panels);
    cpu::share_panels(pool, run % 8, work, [&](const cpu::Stretch& stretch) {
      for (int64_t panel = stretch.panels.begin; panel < stretch.panels.end; ++panel) {
        ++claims.at(stretch.pass * work.panels + panel);
      }
    });
    ASSERT_THAT(claims, testing::Each(1));
  }
}

}  // namespace
}  // namespace sprat::test
