// The default executor. OpenMP's team is torch's too, so no other threads compete with it. But each
// of its runs waits for every thread, which costs whole time slices once one has lost its core, and
// it cannot shrink without ending threads that torch would start again. So a team of sprat's own
// stands in where there are more threads than CPUs, while the machine is busy, and after a fork,
// which leaves OpenMP waiting for threads that are gone.

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <exception>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "core/float_mode.h"
#include "core/forks.h"
#include "core/machine.h"
#include "core/stall_meter.h"
#include "core/team.h"
#include "sprat/executor.h"
#include "sprat/thread_pool.h"

namespace sprat {
namespace {

using Clock = StallMeter::Clock;

/// How many forks lie between the first process that is known of and this one.
std::atomic<int> forks = 0;
/// At load, because others may use OpenMP, and fork, before sprat's first call.
[[gnu::constructor]] void watch_forks() { pthread_atfork(nullptr, nullptr, note_fork); }

/// Whether this thread is in a task of a `Team`, which OpenMP does not know of.
thread_local bool in_team_task = false;

/// Sets a variable for as long as it lives.
template <class T>
class Scoped {
 public:
  Scoped(T& variable, T value) : variable_(variable), previous_(std::exchange(variable, value)) {}
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { variable_ = previous_; }

 private:
  T& variable_;
  T previous_;
};

void run_with_team(Team& team, int64_t count, Task task) {
  team.run(count, [&](int64_t index) {
    const Scoped mark(in_team_task, true);
    task(index);
  });
}

/// An engine may have pinned each of OpenMP's threads, so the caller's mask does not say enough.
std::vector<int> cores_of_openmp_team() {
  std::set<int> cores;
  std::mutex mutex;
#pragma omp parallel
  {
    const std::vector<int> own = machine::allowed_cores();
    const std::scoped_lock lock(mutex);
    cores.insert(own.begin(), own.end());
  }
  return {cores.begin(), cores.end()};
}

/// Stops OpenMP's threads from spinning for a while. Where two share a core, each of torch's own
/// operations would spin through time slices. libgomp has no setting for that once it is loaded,
/// but it spins only briefly while it has more threads than CPUs, so this holds a few idle ones.
/// It holds none if a few are not enough: libgomp ends the process when it cannot start a thread.
void calm_openmp(int threads_in_use) {
  constexpr intptr_t kMostHeld = 4;
  const auto hold = [](void* count) -> void* {
#pragma omp parallel num_threads(static_cast<int>(std::bit_cast<intptr_t>(count)))
    std::this_thread::sleep_for(StallMeter::kBusyTime);
    return nullptr;
  };
  const intptr_t count = std::max(omp_get_num_procs() - threads_in_use, 0) + 2;
  if (count > kMostHeld) return;
  pthread_t holder{};
  if (pthread_create(&holder, nullptr, hold, std::bit_cast<void*>(count)) == 0)
    pthread_detach(holder);
}

/// Returns how late the last thread came, or 0 if none stalled.
Clock::duration run_with_openmp(int64_t count, Task task) {
  const Clock::time_point start = Clock::now();
  // Thread i starts with task i, so a repeated call finds its data in the same caches. The rest
  // go to whichever thread is free, so a slow thread does not hold up the others.
  std::atomic<int64_t> claimed = 0;
  std::atomic<Clock::duration> stall{};
  std::exception_ptr failure;
  const FloatMode mode = FloatMode::current();
#pragma omp parallel
  try {
    if (const auto late = Clock::now() - start; late >= StallMeter::kLeastStall) stall = late;
    const int threads = omp_get_num_threads();
    for (int64_t index = omp_get_thread_num(); index < count;) {
      mode.apply_to([&] { task(index); });
      if (count <= threads) break;
      index = threads + claimed.fetch_add(1, std::memory_order_relaxed);
    }
  } catch (...) {
    claimed = count;
#pragma omp critical(sprat_failure)
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
  return stall;
}

/// The threads of one calling thread. OpenMP too keeps a team for each.
class Threads {
 public:
  /// Null where the caller has to work alone. It starts threads only when OpenMP does: on first
  /// use, and when the number asked for changes.
  static Threads* of_caller() {
    if (in_team_task) return nullptr;
    thread_local Threads threads;
    if (threads.is_borrowing_) return &threads;
    if (omp_in_parallel() != 0 || omp_get_max_threads() == 1) return nullptr;
    if (threads.asked_ != omp_get_max_threads() || threads.forks_ != forks) threads.start();
    return &threads;
  }

  int count() const { return stand_in_->size(); }

  void run(int64_t tasks, Task task) {
    if (is_borrowing_) return run_with_team(*borrowed_, tasks, task);
    if (!suits_openmp()) return run_with_team(*stand_in_, tasks, task);
    run_watched(tasks, task);
  }

  /// A team's runs cost half as much as OpenMP's, so one borrows its threads for all stages.
  void run_stages(Task stages) {
    if (is_borrowing_ || !suits_openmp()) return stages(0);
    std::exception_ptr failure;
    borrowed_->reopen();
    run_watched(count(), [&](int64_t thread) {
      if (thread > 0) return borrowed_->serve(static_cast<int>(thread));
      try {
        const Scoped mark(is_borrowing_, true);
        stages(0);
      } catch (...) {
        failure = std::current_exception();
      }
      borrowed_->dismiss();
    });
    if (failure) std::rethrow_exception(failure);
  }

 private:
  void start() {
    const std::vector<int> cores = forks == 0 ? cores_of_openmp_team() : machine::allowed_cores();
    const int threads = std::min(omp_get_max_threads(), machine::threads_for(cores));
    asked_ = 0;  // In case a thread cannot be started.
    borrowed_ = Team::make(threads);
    // Now, because the call that first needs it must not allocate.
    stand_in_ = Team::make(threads);
    for (int worker = 1; worker < threads; ++worker) stand_in_->add_worker(cores);
    asked_ = omp_get_max_threads();
    forks_ = forks;
  }

  bool suits_openmp() const {
    return count() == asked_ && forks_ == 0 && !stalls_.is_busy(Clock::now());
  }

  void run_watched(int64_t tasks, Task task) {
    const Clock::duration stall = run_with_openmp(tasks, task);
    if (stall.count() == 0) return;
    const Clock::time_point now = Clock::now();
    stalls_.add(now, stall);
    if (stalls_.is_busy(now)) calm_openmp(asked_);
  }

  int asked_ = 0;
  int forks_ = 0;
  Team::Owner stand_in_;
  Team::Owner borrowed_;
  bool is_borrowing_ = false;
  StallMeter stalls_;
};

class OpenMpExecutor final : public Executor {
 public:
  int concurrency() const override {
    const Threads* threads = Threads::of_caller();
    return threads == nullptr ? 1 : threads->count();
  }

  void run(int64_t count, Task task) override {
    Threads* threads = count > 1 ? Threads::of_caller() : nullptr;
    if (threads != nullptr) return threads->run(count, task);
    for (int64_t index = 0; index < count; ++index) task(index);
  }

  void run_stages(Task stages) override {
    Threads* threads = Threads::of_caller();
    threads == nullptr ? stages(0) : threads->run_stages(stages);
  }

  std::span<const int> nodes() const override { return nodes_.ids(); }
  int current_node() const override { return nodes_.current(); }

 private:
  machine::Nodes nodes_{machine::allowed_cores()};
};

}  // namespace

void note_fork() { ++forks; }

Executor& openmp_executor() {
#ifdef __SANITIZE_THREAD__
  // ThreadSanitizer cannot see libgomp's barriers, and would take every task for a race.
  static ThreadPool executor({.threads = 3});
#else
  static OpenMpExecutor executor;
#endif
  return executor;
}

}  // namespace sprat
