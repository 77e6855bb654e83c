#include "sprat/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <optional>
#include <thread>
#include <utility>

#include "core/machine.h"
#include "core/text.h"
#include "core/waiting.h"

namespace sprat {
namespace {

using std::chrono::microseconds;

constexpr int kMostThreads = 8192;
/// An idle worker offers its core to other threads after each spell, and sleeps after the last.
constexpr microseconds kSpell{50};
constexpr int kSpells = 40;
/// A caller that has waited this long sleeps, which frees its core for a worker that lost its own.
constexpr microseconds kCallerPatience{500};
/// Processors fetch cache lines in pairs.
constexpr size_t kApart = 128;

/// One thread's share of a run. A claim needs no generation count: whoever takes an index from the
/// lane holds a task of the present run, which cannot end before that task does.
class alignas(kApart) Lane {
 public:
  /// The lane must be finished.
  void fill(Task task, int64_t first, uint32_t count) {
    task_ = task;
    first_ = first;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store({0, count}, std::memory_order_release);
  }

  bool has_work() const { return !unclaimed_.load().empty(); }
  bool finished() const { return unfinished_ == 0; }

  /// The owner takes from the front and others from the back, so its tasks stay consecutive.
  std::optional<int64_t> claim(bool owner) {
    for (Range range = unclaimed_.load(std::memory_order_relaxed); !range.empty();) {
      const Range rest =
          owner ? Range{range.begin + 1, range.end} : Range{range.begin, range.end - 1};
      if (unclaimed_.compare_exchange_weak(range, rest, std::memory_order_acquire,
                                           std::memory_order_relaxed)) {
        return first_ + (owner ? range.begin : rest.end);
      }
    }
    return std::nullopt;
  }

  /// Only between a claim and its `finish`.
  Task task() const { return *task_; }
  void finish(uint32_t tasks) { unfinished_ -= tasks; }

 private:
  struct alignas(uint64_t) Range {
    uint32_t begin, end;
    bool empty() const { return begin == end; }
  };

  std::atomic<Range> unclaimed_{Range{0, 0}};
  std::atomic<uint32_t> unfinished_ = 0;
  std::optional<Task> task_;
  int64_t first_ = 0;
};

}  // namespace

class ThreadPool::Team {
 public:
  explicit Team(int threads) : lanes_(threads) {}
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  ~Team() {
    stopping_ = true;
    work_.ring();
    for (std::thread& worker : workers_) worker.join();
  }

  /// Returns false if the next worker may run on none of `cores`.
  bool add_worker(std::span<const int> cores) {
    const int self = static_cast<int>(workers_.size()) + 1;
    const pthread_t worker = workers_.emplace_back([this, self] { serve(self); }).native_handle();
    pthread_setname_np(worker, "sprat");
    return machine::confine(worker, cores);
  }

  int size() const { return static_cast<int>(lanes_.size()); }
  bool forked() const { return getpid() != process_; }

  /// Runs tasks [first, first + count), unless the team is in use.
  bool try_run(Task task, int64_t first, uint32_t count) {
    if (in_use_.exchange(true, std::memory_order_acquire)) return false;
    const auto start_of = [&](int64_t lane) { return (lane * count + size() - 1) / size(); };
    for (int lane = 0; lane < size(); ++lane) {
      const int64_t share = start_of(lane + 1) - start_of(lane);
      if (share > 0) lanes_[lane].fill(task, first + start_of(lane), share);
    }
    // Orders the lanes before the bell. ThreadSanitizer does not understand a fence.
    in_use_.exchange(true);
    work_.ring();

    work(0);
    for (const Lane& lane : lanes_) {
      const auto finished = [&] { return lane.finished(); };
      if (spin_until(finished, kCallerPatience)) continue;
      while (!finished()) progress_.sleep_unless(finished);
    }
    const std::exception_ptr failure = std::exchange(failure_, nullptr);
    if (failure) failed_ = false;
    in_use_.store(false, std::memory_order_release);
    if (failure) std::rethrow_exception(failure);
    return true;
  }

  void wake() {
    ++wakes_;
    work_.ring();
  }

 private:
  void serve(int self) {
    const Lane& lane = lanes_[self];
    while (!stopping_) {
      const uint32_t wakes = wakes_;
      const auto called = [&] { return lane.has_work() || wakes_ != wakes || stopping_; };
      int spells = 0;
      while (!spin_until(called, kSpell) && ++spells < kSpells) std::this_thread::yield();
      if (spells == kSpells) work_.sleep_unless(called);
      work(self);
    }
  }

  /// Empties the thread's own lane, and then the others.
  void work(int self) {
    for (int step = 0; step < size(); ++step) {
      Lane& lane = lanes_[(self + step) % size()];
      uint32_t done = 0;
      for (; const std::optional<int64_t> index = lane.claim(step == 0); ++done) {
        attempt(lane.task(), *index);
      }
      if (done == 0) continue;
      lane.finish(done);
      progress_.ring();
    }
  }

  void attempt(Task task, int64_t index) {
    if (failed_.load(std::memory_order_relaxed)) return;
    try {
      task(index);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  // Workers read these all the time, and an ordinary run writes none of them.
  std::vector<Lane> lanes_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> failed_ = false;
  std::atomic<uint32_t> wakes_ = 0;
  Bell work_;
  Bell progress_;

  alignas(kApart) std::atomic<bool> in_use_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
  pid_t process_ = getpid();
};

ThreadPool::ThreadPool(const ThreadPoolOptions& options) {
  const std::span<const int> named = options.cores;
  int threads = options.threads;
  if (threads == 0) threads = named.empty() ? available_threads() : static_cast<int>(named.size());
  if (threads < 1 || threads > kMostThreads) {
    fail("a thread pool needs 1 to {} threads, not {}", kMostThreads, threads);
  }
  for (const int core : named) {
    if (core < 0 || core >= sysconf(_SC_NPROCESSORS_CONF)) {
      fail("a thread pool cannot use core {}: this machine has no such core", core);
    }
  }
  // A new thread inherits its creator's mask, which OpenMP may have narrowed to one core.
  const std::vector<int> allowed = machine::allowed_cores();
  team_ = std::make_unique<Team>(threads);
  for (int worker = 1; worker < threads; ++worker) {
    if (named.empty()) {
      team_->add_worker(allowed);
      continue;
    }
    const std::span<const int> core = named.subspan(worker % named.size(), 1);
    if (!team_->add_worker(core)) {
      fail("a thread pool cannot use core {}: this process may not run there", core.front());
    }
  }
}

ThreadPool::~ThreadPool() {
  // A forked child has the workers' handles but not the workers, so it cannot join them.
  if (team_->forked()) std::ignore = team_.release();
}

int ThreadPool::concurrency() const { return team_->size(); }

void ThreadPool::run(int64_t count, Task task) {
  for (int64_t next = 0; next < count;) {
    const auto batch = static_cast<uint32_t>(std::min<int64_t>(count - next, UINT32_MAX));
    if (batch > 1 && team_->try_run(task, next, batch)) {
      next += batch;
    } else {
      task(next++);
    }
  }
}

void ThreadPool::wake() { team_->wake(); }

}  // namespace sprat
