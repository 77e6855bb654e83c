#include "cpu/panel_queue.h"

#include <atomic>

namespace sprat::cpu {
namespace {

int64_t half_of(Range items) { return ceil_div(items.size(), 2); }

}  // namespace

// A node without a thread still has a lane, which others take.
PanelQueue::PanelQueue(const PanelWork& work, int threads, int nodes)
    : work_(work), lane_count_(std::max(threads, nodes)), nodes_(nodes) {
  for (int node = 0; node < nodes_; ++node) {
    const Range lanes = lanes_of(node);
    const Range items = items_of(node);
    for (int64_t index = 0; index < lanes.size(); ++index) {
      const Range share = share_of(items.size(), lanes.size(), index);
      Lane& lane = lanes_[lanes.begin + index];
      lane.items.reset({items.begin + share.begin, items.begin + share.end});
      lane.node = node;
      lane.joined = 0;
    }
  }
}

int PanelQueue::join(int task, int node) {
  if (nodes_ == 1) return task;
  // There are lanes for all threads, though not always on their own nodes.
  for (;; ++node) {
    const Range lanes = lanes_of(node % nodes_);
    const int64_t lane = lanes.begin + std::atomic_ref(lanes_[lanes.begin].joined)++;
    if (lane < lanes.end) return static_cast<int>(lane);
  }
}

std::optional<Stretch> PanelQueue::claim(int lane) {
  Lane& own = lanes_[lane];
  do {
    Stretch stretch;
    bool is_last = false;
    const Range items = own.items.claim_front([&](Range rest) {
      stretch = locate(rest.begin);
      const int64_t count =
          std::min({work_.most_claimed, rest.size() - rest.size() / work_.left_divisor,
                    stretch.panels.size()});
      is_last = count == rest.size();
      return count;
    });
    if (items.size() == 0) continue;
    stretch.panels.end = stretch.panels.begin + items.size();
    const Stretch next = locate(is_last ? items.end - 1 : items.end);
    stretch.next_pass = next.pass;
    stretch.next_panel = next.panels.begin;
    return stretch;
  } while (steal(own, lanes_of(own.node)) || (nodes_ > 1 && steal(own, {0, lane_count_})));
  return std::nullopt;
}

Range PanelQueue::lanes_of(int node) const { return share_of(lane_count_, nodes_, node); }

Range PanelQueue::items_of(int node) const {
  const Range slice = node_panels(work_.panels, nodes_, node);
  return {slice.begin * work_.passes, slice.end * work_.passes};
}

Stretch PanelQueue::locate(int64_t item) const {
  int node = 0;
  while (items_of(node).end <= item) ++node;
  const Range slice = node_panels(work_.panels, nodes_, node);
  const int64_t within = item - slice.begin * work_.passes;
  return {within / slice.size(), {slice.begin + within % slice.size(), slice.end}};
}

/// Returns false if the victims have nothing left.
bool PanelQueue::steal(Lane& thief, Range victims) {
  for (;;) {
    Lane* longest = nullptr;
    for (int64_t lane = victims.begin, most = 0; lane < victims.end; ++lane) {
      const int64_t size = lanes_[lane].items.peek().size();
      if (size <= most) continue;
      most = size;
      longest = &lanes_[lane];
    }
    if (longest == nullptr) return false;
    const Range taken = longest->items.claim_back(half_of);
    if (taken.size() == 0) continue;
    thief.items.reset(taken);
    return true;
  }
}

}  // namespace sprat::cpu
