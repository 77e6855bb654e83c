#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "sprat/executor.h"

namespace sprat {

/// How many threads this process can keep busy: the least of its affinity mask and its cgroup's
/// CPU quota in whole CPUs, and at least one.
int available_threads();

struct ThreadPoolOptions {
  /// Counts the thread that calls `run`. 0 means one for each of `cores`, or `available_threads()`.
  int threads = 0;
  /// Pins worker i to `cores[i % cores.size()]`. Workers count from 1: the first core is left for
  /// the caller, whom the pool never pins. Without cores, workers are only spread over the memory
  /// nodes, and each is kept on its own.
  std::vector<int> cores{};
};

/// An executor for short, frequent runs, whose workers spin for 2 ms before they sleep.
///
/// The caller of `run` is thread 0. Each thread starts on its own contiguous share of the tasks and
/// then takes what others have not begun, so a run never waits for a worker that is asleep or has
/// lost its core between tasks. `run` does not allocate. A call that finds the pool in use, as a
/// nested one does, works alone until the pool is free. So does any call in a forked child.
class ThreadPool final : public Executor {
 public:
  explicit ThreadPool(const ThreadPoolOptions& options = {});
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() override;

  int concurrency() const override;
  void run(int64_t count, Task task) override;
  std::span<const int> nodes() const override;
  int current_node() const override;

  /// Says that a run is coming: workers start to spin, or spin on. It does not wait for them.
  void wake();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sprat
