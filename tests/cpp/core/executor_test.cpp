#include "sprat/executor.h"

#include <gtest/gtest.h>
#include <omp.h>

#include <atomic>
#include <cfenv>
#include <latch>
#include <thread>
#include <vector>

#include "core/expect_error.h"
#include "core/forked_child.h"
#include "core/stall_meter.h"
#include "sprat/thread_pool.h"

namespace sprat::core_test {
namespace {

TEST(Executor, RunsEachTaskOnce) {
  const int64_t threads = openmp_executor().concurrency();
  ASSERT_GE(threads, 1);
  for (const int64_t count : std::vector<int64_t>{0, 1, threads - 1, threads, threads + 1, 1000}) {
    std::vector<std::atomic<int>> calls(count);
    openmp_executor().run(count, [&](int64_t index) { ++calls.at(index); });
    for (const std::atomic<int>& call : calls) EXPECT_EQ(call, 1);
  }
}

bool sums_inside_its_own_tasks() {
  std::atomic<int64_t> sum = 0;
  openmp_executor().run(10, [&](int64_t tens) {
    openmp_executor().run(10, [&](int64_t ones) { sum += 10 * tens + ones; });
  });
  return sum == 4950;
}

TEST(Executor, FollowsOpenMpUpToTheAvailableThreads) {
  std::jthread([] {  // The setting is this thread's alone.
    for (const int asked : {2, 1, available_threads() + 3}) {
      omp_set_num_threads(asked);
      EXPECT_EQ(openmp_executor().concurrency(), std::min(asked, available_threads()));
      EXPECT_TRUE(sums_inside_its_own_tasks());
      openmp_executor().run(4, [](int64_t) { EXPECT_EQ(openmp_executor().concurrency(), 1); });
    }
  })
      .join();
}

TEST(Executor, RunsStagesOnTheCallerWithAllItsThreads) {
  Executor& executor = openmp_executor();
  const int threads = executor.concurrency();
  const std::thread::id caller = std::this_thread::get_id();
  for (int round = 0; round < 50; ++round) {
    int calls = 0;
    executor.run_stages([&](int64_t) {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      EXPECT_EQ(executor.concurrency(), threads);
      EXPECT_TRUE(sums_inside_its_own_tasks());
      executor.run_stages([&](int64_t) { ++calls; });
    });
    EXPECT_EQ(calls, 1);
    const auto failing = [&](int64_t) { executor.run(9, [](int64_t) { throw Error("failed"); }); };
    EXPECT_ERROR(executor.run_stages(failing), "failed");
  }
}

TEST(Executor, RunsInAForkedChild) {
  ASSERT_TRUE(sums_inside_its_own_tasks());
  EXPECT_TRUE(holds_in_a_forked_child(sums_inside_its_own_tasks));
}

/// How many threads round a sum up when each takes one task.
int threads_that_round_up(Executor& executor) {
  std::latch all(executor.concurrency());
  std::atomic<int> count = 0;
  executor.run(executor.concurrency(), [&](int64_t) {
    all.arrive_and_wait();
    const volatile float tiny = 1e-20F;
    count += 1 + tiny > 1 ? 1 : 0;
  });
  return count;
}

TEST(Executor, TasksRunInTheFloatModeOfTheCaller) {
  ThreadPool pool({.threads = 3});
  for (Executor* executor : std::vector<Executor*>{&openmp_executor(), &pool}) {
    EXPECT_EQ(threads_that_round_up(*executor), 0);
    std::fesetround(FE_UPWARD);
    EXPECT_EQ(threads_that_round_up(*executor), executor->concurrency());
    std::fesetround(FE_TONEAREST);
  }
#ifndef __SANITIZE_THREAD__  // It cannot see OpenMP's barriers.
  // torch shares these threads, so they have their own mode back.
#pragma omp parallel
  {
    const volatile float tiny = 1e-20F;
    EXPECT_EQ(1 + tiny, 1);
  }
#endif
}

TEST(StallMeter, TellsABusyMachineFromHiccups) {
  using std::chrono::milliseconds;
  StallMeter meter;
  StallMeter::Clock::time_point now{std::chrono::hours(1)};
  const auto stalls_until_busy = [&](milliseconds apart, milliseconds stall) {
    int stalls = 0;
    for (; stalls < 100 && !meter.is_busy(now); ++stalls) meter.add(now += apart, stall);
    return stalls;
  };
  EXPECT_EQ(stalls_until_busy(milliseconds(2000), milliseconds(1000)), 100);
  EXPECT_EQ(stalls_until_busy(milliseconds(30), milliseconds(3)), 100);
  EXPECT_LE(stalls_until_busy(milliseconds(4), milliseconds(3)), 5);
  EXPECT_TRUE(meter.is_busy(now + milliseconds(400)));
  EXPECT_FALSE(meter.is_busy(now += milliseconds(500)));
  EXPECT_LE(stalls_until_busy(milliseconds(4), milliseconds(3)), 3);
}

TEST(Executor, RethrowsAndStaysUsable) {
  for (const int64_t failing : {0, 1, 99}) {
    const auto task = [&](int64_t index) {
      if (index == failing) throw Error("task failed");
    };
    EXPECT_ERROR(openmp_executor().run(100, task), "task failed");
  }
}

}  // namespace
}  // namespace sprat::core_test
