#pragma once

// How threads share the panels of several passes over weights, such as one for each expert.
//
// Each memory node has a slice of every pass's panels. A node's panels, pass after pass, are cut
// into one lane for each of its threads, so a thread reads one long stream and knows what to
// prefetch. A thread that runs out takes the back half of the longest lane: of its own node while
// that has any, and then of any node.

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "core/unclaimed.h"
#include "cpu/kernel_set.h"
#include "cpu/tasks.h"

namespace sprat::cpu {

struct PanelWork {
  int64_t passes = 1;
  int64_t panels = 0;  ///< Of each pass.
  /// The most that a thread claims at once. Nobody can help with those, but each claim has a cost.
  int64_t most_claimed = 1;
  /// A claim also leaves 1 / this of the thread's lane, rounded down, for others to take.
  int64_t left_divisor = 2;
};

/// Adjacent panels of one pass.
struct Stretch {
  int64_t pass = 0;
  Range panels;
  /// What the thread should prefetch after them: the start of its next stretch, or if it has none,
  /// the last of these panels again, which wastes no bandwidth.
  int64_t next_pass = 0;
  int64_t next_panel = 0;
};

class PanelQueue {
 public:
  static constexpr int kMostLanes = 256;

  /// `threads` and `nodes` are at most `kMostLanes`.
  PanelQueue(const PanelWork& work, int threads, int nodes);

  /// The lane of the thread that runs task `task` on `node`. Each task asks once.
  int join(int task, int node);
  /// Empty once all is claimed.
  std::optional<Stretch> claim(int lane);

 private:
  struct alignas(kCacheLine) Lane {
    Unclaimed items;
    int node;
    int joined;  ///< In the first lane of a node: how many threads have asked for one there.
  };

  Range lanes_of(int node) const;
  /// Items are numbered by node, then by pass, then by panel.
  Range items_of(int node) const;
  /// The item's pass, and the panels from it to the end of its node's slice.
  Stretch locate(int64_t item) const;
  bool steal(Lane& thief, Range victims);

  PanelWork work_;
  int lane_count_;
  int nodes_;
  std::array<Lane, kMostLanes> lanes_;
};

/// Calls `body(stretch)` until each panel of each pass has been in one, on up to `threads` threads.
template <class Body>
void share_panels(Executor& executor, int64_t threads, const PanelWork& work, Body body) {
  threads = std::min({threads, int64_t{PanelQueue::kMostLanes}, work.passes * work.panels});
  if (threads <= 1) {
    for (int64_t pass = 0; pass < work.passes; ++pass) {
      const bool is_last = pass + 1 == work.passes;
      body(Stretch{
          pass, {0, work.panels}, is_last ? pass : pass + 1, is_last ? work.panels - 1 : 0});
    }
    return;
  }
  const int nodes = std::min<int64_t>(node_count(executor), PanelQueue::kMostLanes);
  PanelQueue queue(work, threads, nodes);
  executor.run(threads, [&](int64_t task) {
    const int lane = queue.join(task, nodes > 1 ? executor.current_node() : 0);
    while (const std::optional<Stretch> stretch = queue.claim(lane)) body(*stretch);
  });
}

}  // namespace sprat::cpu
