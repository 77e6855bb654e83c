#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

namespace sprat {

/// Starts to fetch a cache line that this thread is about to write.
inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm("prefetchw (%0)" : : "r"(address));  // The builtin only reads, unless a flag allows more.
#else
  __builtin_prefetch(address, 1);
#endif
}

/// Spins until `ready()` or for about `patience`, and says whether it was the former.
template <class Condition>
bool spin_until(const Condition& ready, std::chrono::microseconds patience) {
  using Clock = std::chrono::steady_clock;
  const auto spin_briefly = [&] {
    for (int turn = 0; turn < 64; ++turn) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");  // `yield` takes no time on most cores.
#endif
    }
    return false;
  };
  if (spin_briefly()) return true;
  for (const auto deadline = Clock::now() + patience; Clock::now() < deadline;) {
    if (spin_briefly()) return true;
  }
  return false;
}

/// Where threads sleep until something changes. Unlike a condition variable it has no lock, which
/// a fork could leave held, and ringing it while nobody sleeps is one load.
class Bell {
 public:
  /// Sleeps until the next `ring`, unless `ready()`; it may also return early. `ready` and the
  /// change that precedes `ring` must both be sequentially consistent.
  template <class Condition>
  void sleep_unless(const Condition& ready) {
    const uint32_t rings = rings_;
    awaited_ = true;
    if (!ready()) syscall(SYS_futex, &rings_, FUTEX_WAIT_PRIVATE, rings, nullptr);
  }

  void ring() {
    if (!awaited_ || !awaited_.exchange(false)) return;
    ++rings_;
    syscall(SYS_futex, &rings_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

 private:
  std::atomic<uint32_t> rings_ = 0;
  std::atomic<bool> awaited_ = false;
};

}  // namespace sprat
