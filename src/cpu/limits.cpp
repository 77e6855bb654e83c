#include "sprat/limits.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "core/text.h"
#include "cpu/dispatch.h"

namespace sprat::limits {
namespace {

/// About a millisecond.
constexpr int64_t kSpinRounds = 1 << 18;
/// Another process can only lower a peak, so the best of a few counts.
constexpr int kSpinAttempts = 5;
/// Several tasks each, so that the threads finish together.
constexpr int64_t kReadTasksPerThread = 8;

double seconds_to_run(Executor& executor, int64_t tasks, Task task) {
  executor.run(executor.concurrency(), [](int64_t /*task*/) {});  // Wakes the threads.
  const auto start = std::chrono::steady_clock::now();
  executor.run(tasks, task);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double peak_of(int64_t (*spin)(int64_t rounds), Executor& executor) {
  double peak = 0;
  for (int attempt = 0; attempt < kSpinAttempts; ++attempt) {
    std::atomic<int64_t> operations = 0;
    const double seconds = seconds_to_run(executor, executor.concurrency(), [&](int64_t /*task*/) {
      operations += spin(kSpinRounds);
    });
    peak = std::max(peak, static_cast<double>(operations) / seconds);
  }
  return peak;
}

}  // namespace

double cpu_read_bandwidth(std::span<const std::byte> memory, Executor& executor) {
  const auto read = cpu::choose_kernels().read_memory;
  const int64_t tasks = executor.concurrency() * kReadTasksPerThread;
  const size_t share = memory.size() / tasks / cpu::kCacheLine * cpu::kCacheLine;
  if (share == 0) {
    fail("found {} bytes to measure bandwidth on, needed more than the caches hold", memory.size());
  }
  const double seconds = seconds_to_run(
      executor, tasks, [&](int64_t task) { read(memory.data() + task * share, share); });
  return static_cast<double>(share * tasks) / seconds;
}

double cpu_int8_peak(Executor& executor) {
  return peak_of(cpu::choose_kernels().spin_integers, executor);
}

double cpu_float_peak(Executor& executor) {
  return peak_of(cpu::choose_kernels().spin_floats, executor);
}

}  // namespace sprat::limits
