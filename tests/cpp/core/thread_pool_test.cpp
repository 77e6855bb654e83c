#include "sprat/thread_pool.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <atomic>
#include <latch>
#include <thread>
#include <vector>

#include "core/expect_error.h"
#include "core/forked_child.h"
#include "core/machine.h"

namespace sprat::core_test {
namespace {

using std::chrono::milliseconds;

/// Plain counters, so that ThreadSanitizer checks that a run orders its tasks with its caller.
bool runs_each_once(Executor& executor, int64_t count) {
  std::vector<int> calls(count);
  executor.run(count, [&](int64_t index) { ++calls.at(index); });
  return calls == std::vector<int>(count, 1);
}

/// Calls `action` once on each of the pool's threads, by holding each until all have come.
void on_every_thread(ThreadPool& pool, Task action) {
  std::latch all(pool.concurrency());
  pool.run(pool.concurrency(), [&](int64_t index) {
    all.arrive_and_wait();
    action(index);
  });
}

TEST(ThreadPool, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool({.threads = threads});
    EXPECT_EQ(pool.concurrency(), threads);
    for (int run = 0; run < 2000; ++run) ASSERT_TRUE(runs_each_once(pool, run % 37));
    EXPECT_TRUE(runs_each_once(pool, 100'000));
  }
  EXPECT_EQ(ThreadPool().concurrency(), available_threads());
}

TEST(ThreadPool, WakesWorkersAndCallerFromSleep) {
  ThreadPool pool({.threads = 4});
  const std::thread::id caller = std::this_thread::get_id();
  for (int run = 0; run < 4; ++run) {
    std::this_thread::sleep_for(milliseconds(10));
    if (run % 2 == 1) pool.wake();
    std::atomic<int> workers = 0;
    on_every_thread(pool, [&](int64_t) {
      if (std::this_thread::get_id() == caller) return;
      std::this_thread::sleep_for(milliseconds(5));
      ++workers;
    });
    EXPECT_EQ(workers, 3);
  }
}

TEST(ThreadPool, RethrowsAndStaysUsable) {
  ThreadPool pool({.threads = 3});
  for (const int64_t failing : {0, 1, 2}) {
    const auto task = [&](int64_t index) {
      if (index >= failing) throw Error("task failed");
    };
    EXPECT_ERROR(on_every_thread(pool, task), "task failed");
    EXPECT_TRUE(runs_each_once(pool, 100));
  }
}

TEST(ThreadPool, TakesNestedAndConcurrentRuns) {
  ThreadPool pool({.threads = 3});
  std::vector<std::jthread> callers(3);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int run = 0; run < 200; ++run) {
        pool.run(7, [&](int64_t count) { EXPECT_TRUE(runs_each_once(pool, count)); });
      }
    });
  }
}

// The child has no workers at all, so this also shows that a run does not wait for absent ones.
TEST(ThreadPool, RunsAndEndsInAForkedChild) {
  auto pool = std::make_unique<ThreadPool>(ThreadPoolOptions{.threads = 4});
  on_every_thread(*pool, [](int64_t) {});
  EXPECT_TRUE(holds_in_a_forked_child([&] {
    pool->wake();
    const bool right = runs_each_once(*pool, 100);
    pool.reset();
    return right;
  }));
}

TEST(ThreadPool, PinsWorkersOnlyToNamedCores) {
  const std::vector<int> allowed = machine::allowed_cores();
  const std::thread::id caller = std::this_thread::get_id();
  const auto expect_workers_on = [&](ThreadPool&& pool, const std::vector<int>& cores) {
    ASSERT_EQ(pool.concurrency(), 2);
    on_every_thread(pool, [&](int64_t) {
      if (std::this_thread::get_id() == caller) return;
      cpu_set_t mask;
      ASSERT_EQ(sched_getaffinity(0, sizeof(mask), &mask), 0);
      EXPECT_EQ(CPU_COUNT(&mask), cores.size());
      for (const int core : cores) EXPECT_TRUE(CPU_ISSET(core, &mask));
    });
  };
  expect_workers_on(ThreadPool({.cores = {allowed.front(), allowed.back()}}), {allowed.back()});
  expect_workers_on(ThreadPool({.threads = 2}), machine::Nodes(allowed).spread(2).back());
  EXPECT_EQ(machine::allowed_cores(), allowed);
}

TEST(ThreadPool, RefusesImpossibleOptions) {
  EXPECT_ERROR(ThreadPool({.threads = -1}), "needs 1 to 8192 threads, not -1");
  EXPECT_ERROR(ThreadPool({.cores = {-1}}), "cannot use core -1");
  EXPECT_ERROR(ThreadPool({.cores = {0, 100'000}}), "cannot use core 100000");
}

}  // namespace
}  // namespace sprat::core_test
