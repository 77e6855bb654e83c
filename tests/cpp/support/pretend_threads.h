#pragma once

#include <vector>

#include "sprat/executor.h"

namespace sprat::test {

/// Claims any number of threads and memory nodes, and runs the tasks from last to first. The nodes
/// are all Linux's node 0, and tasks take turns on them.
class PretendThreads final : public Executor {
 public:
  explicit PretendThreads(int threads, int nodes = 0) : threads_(threads), nodes_(nodes, 0) {}

  int concurrency() const override { return threads_; }
  void run(int64_t count, Task task) override {
    while (count > 0) task(task_ = --count);
  }
  std::span<const int> nodes() const override { return nodes_; }
  int current_node() const override { return static_cast<int>(task_ % std::ssize(nodes_)); }

 private:
  int threads_;
  std::vector<int> nodes_;
  int64_t task_ = 0;
};

}  // namespace sprat::test
