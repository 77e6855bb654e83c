#pragma once

#include <algorithm>
#include <chrono>

namespace sprat {

/// Tells a busy machine from a hiccup, by how long runs have waited for threads to arrive.
class StallMeter {
 public:
  using Clock = std::chrono::steady_clock;

  /// Waking a thread on an idle core takes less than this.
  static constexpr std::chrono::microseconds kLeastStall{500};
  /// How long a machine then counts as busy.
  static constexpr std::chrono::milliseconds kBusyTime{500};

  bool is_busy(Clock::time_point now) const { return now < busy_until_; }

  void add(Clock::time_point now, Clock::duration stall) {
    const Clock::duration forgiven = (now - std::max(latest_, busy_until_)) / kTolerance;
    lost_ = std::max(lost_ - forgiven, {}) + std::min(stall, kMostCounted);
    latest_ = now;
    if (lost_ < kMostLost) return;
    // The machine is likely to be busy afterwards too, which should not take as long to find out.
    busy_until_ = now + kBusyTime;
    lost_ = kMostLost / 2;
  }

 private:
  /// Stalls may take 1 / this of all time, and `kMostLost` more.
  static constexpr int kTolerance = 8;
  static constexpr Clock::duration kMostLost = std::chrono::milliseconds(12);
  /// About a time slice. One long stall, as when a process is stopped, says no more than that.
  static constexpr Clock::duration kMostCounted = std::chrono::milliseconds(4);

  Clock::duration lost_{};
  Clock::time_point latest_;
  Clock::time_point busy_until_;
};

}  // namespace sprat
