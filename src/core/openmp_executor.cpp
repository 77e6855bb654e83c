#include <omp.h>

#include <atomic>
#include <exception>

#include "sprat/executor.h"

namespace sprat {
namespace {

class OpenMpExecutor final : public Executor {
 public:
  int concurrency() const override { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

  void run(int64_t count, Task task) override {
    if (count <= 1 || concurrency() == 1) {
      for (int64_t index = 0; index < count; ++index) task(index);
      return;
    }
    // Thread i starts with task i, so a repeated call finds its data in the same caches. The rest
    // go to whichever thread is free, so a slow thread does not hold up the others.
    std::atomic<int64_t> claimed = 0;
    std::exception_ptr failure;
#pragma omp parallel
    try {
      const int threads = omp_get_num_threads();
      for (int64_t index = omp_get_thread_num(); index < count;) {
        task(index);
        if (count <= threads) break;
        index = threads + claimed.fetch_add(1, std::memory_order_relaxed);
      }
    } catch (...) {
      claimed = count;
#pragma omp critical(sprat_failure)
      failure = std::current_exception();
    }
    if (failure) std::rethrow_exception(failure);
  }
};

}  // namespace

Executor& openmp_executor() {
  static OpenMpExecutor executor;
  return executor;
}

}  // namespace sprat
