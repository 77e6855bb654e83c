#pragma once

#include <cstdint>
#include <span>
#include <type_traits>

namespace sprat {

/// A borrowed `void(int64_t index)` callable. Unlike `std::function`, it never allocates.
class Task {
 public:
  template <class Callable>
    requires std::is_invocable_v<const Callable&, int64_t>
  Task(const Callable& callable)  // NOLINT(google-explicit-constructor): lambdas convert
      : callable_(&callable), invoke_([](const void* target, int64_t index) {
          (*static_cast<const Callable*>(target))(index);
        }) {}

  void operator()(int64_t index) const { invoke_(callable_, index); }

 private:
  const void* callable_;
  void (*invoke_)(const void*, int64_t);
};

/// Runs sprat's CPU work. An engine with its own thread pool implements this.
class Executor {
 public:
  virtual ~Executor() = default;

  /// How many tasks can run at once.
  virtual int concurrency() const = 0;

  /// Calls `task(i)` once for each i in [0, count), in any order and on any threads, and returns
  /// when all are done. Tasks never wait for each other. If any throws, one exception is rethrown.
  virtual void run(int64_t count, Task task) = 0;

  /// Calls `stages(0)` on this thread. It makes several runs in quick succession, so an executor
  /// whose threads are slow to start may keep them ready meanwhile.
  virtual void run_stages(Task stages) { stages(0); }

  /// The memory nodes that its threads run on, by Linux's numbers; empty if there is only one. A
  /// layer that is packed with several puts a slice of every weight on each, and a call gives each
  /// slice to the threads of its node.
  virtual std::span<const int> nodes() const { return {}; }
  /// Where the calling thread runs, as an index into `nodes`.
  virtual int current_node() const { return 0; }
};

/// The default executor. It uses the process's OpenMP team, so it shares torch's threads.
Executor& openmp_executor();

}  // namespace sprat
