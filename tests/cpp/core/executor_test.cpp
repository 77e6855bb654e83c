#include "sprat/executor.h"

#include <gtest/gtest.h>

#include <atomic>
#include <vector>

#include "core/expect_error.h"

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

TEST(Executor, RunsInsideItsOwnTasks) {
  std::atomic<int64_t> sum = 0;
  openmp_executor().run(10, [&](int64_t tens) {
    openmp_executor().run(10, [&](int64_t ones) { sum += 10 * tens + ones; });
  });
  EXPECT_EQ(sum, 4950);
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
