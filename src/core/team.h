#pragma once

#include <unistd.h>

#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "core/float_mode.h"
#include "core/unclaimed.h"
#include "core/waiting.h"
#include "sprat/executor.h"

namespace sprat {

/// The threads behind a `ThreadPool`, whose comment says how they behave.
class Team {
 public:
  /// A forked child has the workers' handles but not the workers, so there this leaks the team.
  struct Deleter {
    void operator()(Team* team) const;
  };
  using Owner = std::unique_ptr<Team, Deleter>;

  /// `threads` counts the caller of `run`. The others are then added, or borrowed to `serve`.
  static Owner make(int threads) { return Owner(new Team(threads)); }
  /// Returns false if the new worker may run on none of `cores`.
  bool add_worker(std::span<const int> cores);

  int size() const { return static_cast<int>(lanes_.size()); }
  void run(int64_t count, Task task);
  void wake();

  /// Makes the calling thread worker `self`, from 1, until `dismiss`.
  void serve(int self);
  void dismiss();
  /// Lets workers serve again, once all have left.
  void reopen() { dismissed_ = false; }

 private:
  /// Processors fetch cache lines in pairs.
  static constexpr size_t kApart = 128;

  /// One thread's share of a run. A claim needs no count of runs: whoever takes an index holds a
  /// task of the present run, which cannot end before that task does.
  struct alignas(kApart) Lane {
    Unclaimed unclaimed{};
    std::atomic<uint32_t> unfinished = 0;
    std::optional<Task> task;
    int64_t first = 0;  ///< The task that index 0 stands for.
    FloatMode mode = FloatMode::current();
  };

  explicit Team(int threads) : lanes_(threads) {}
  ~Team();

  /// Runs tasks [first, first + count), unless the team is in use.
  bool try_run(Task task, int64_t first, uint32_t count);
  void work(int self);
  void attempt(Task task, int64_t index);

  // An ordinary run only reads these.
  std::vector<Lane> lanes_;
  std::atomic<bool> dismissed_ = false;
  std::atomic<bool> failed_ = false;
  Bell workers_bell_;
  Bell caller_bell_;

  /// All that idle workers read, so one write starts them all.
  alignas(kApart) std::atomic<uint64_t> calls_ = 0;

  alignas(kApart) std::atomic<bool> in_use_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
  pid_t process_ = getpid();
};

}  // namespace sprat
