#pragma once

#include "sprat/executor.h"

namespace sprat::test {

/// Claims any number of threads, and runs the tasks from last to first.
class PretendThreads final : public Executor {
 public:
  explicit PretendThreads(int threads) : threads_(threads) {}

  int concurrency() const override { return threads_; }
  void run(int64_t count, Task task) override {
    while (count > 0) task(--count);
  }

 private:
  int threads_;
};

}  // namespace sprat::test
