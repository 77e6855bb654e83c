#include "core/team.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/machine.h"

namespace sprat {
namespace {

using std::chrono::microseconds;

/// An idle worker offers its core to other threads after each spell, and sleeps after the last.
constexpr microseconds kSpell{50};
constexpr int kSpells = 40;
/// A caller that has waited this long sleeps, which frees its core for a worker that lost its own.
constexpr microseconds kCallerPatience{500};

}  // namespace

void Team::Deleter::operator()(Team* team) const {
  if (getpid() == team->process_) delete team;
}

Team::~Team() {
  dismiss();
  for (std::thread& worker : workers_) worker.join();
}

bool Team::add_worker(std::span<const int> cores) {
  const int self = static_cast<int>(workers_.size()) + 1;
  const pthread_t worker = workers_.emplace_back([this, self] { serve(self); }).native_handle();
  pthread_setname_np(worker, "sprat");
  return machine::confine(worker, cores);
}

void Team::run(int64_t count, Task task) {
  for (int64_t next = 0; next < count;) {
    const auto batch = static_cast<uint32_t>(std::min<int64_t>(count - next, UINT32_MAX));
    if (batch > 1 && try_run(task, next, batch)) {
      next += batch;
    } else {
      task(next++);
    }
  }
}

void Team::wake() {
  ++calls_;
  workers_bell_.ring();
}

void Team::dismiss() {
  dismissed_ = true;
  wake();
}

bool Team::try_run(Task task, int64_t first, uint32_t count) {
  if (in_use_.exchange(true, std::memory_order_acquire)) return false;
  const FloatMode mode = FloatMode::current();
  // Stores would fetch the lanes one after another.
  for (Lane& lane : lanes_) prefetch_to_write(&lane);
  for (int64_t index = 0, begin = 0; index < size(); ++index) {
    const int64_t end = ceil_div((index + 1) * count, size());
    if (end == begin) continue;
    Lane& lane = lanes_[index];
    lane.task = task;
    lane.first = first;
    lane.mode = mode;
    lane.unfinished.store(end - begin, std::memory_order_relaxed);
    lane.unclaimed.reset({std::exchange(begin, end), end});
  }
  wake();

  work(0);
  for (const Lane& lane : lanes_) {
    const auto finished = [&] { return lane.unfinished == 0; };
    if (spin_until(finished, kCallerPatience)) continue;
    while (!finished()) caller_bell_.sleep_unless(finished);
  }
  const std::exception_ptr failure = std::exchange(failure_, nullptr);
  if (failure) failed_ = false;
  in_use_.store(false, std::memory_order_release);
  if (failure) std::rethrow_exception(failure);
  return true;
}

void Team::serve(int self) {
  uint64_t answered = 0;
  const auto is_called = [&] { return calls_ != answered; };
  for (;;) {
    while (!is_called()) workers_bell_.sleep_unless(is_called);
    for (int spell = 0; spell < kSpells; ++spell) {
      if (!spin_until(is_called, kSpell)) {
        work(self);  // By now, any task that is left has an owner who is busy or absent.
        std::this_thread::yield();
        continue;
      }
      answered = calls_;
      if (dismissed_) return;
      if (lanes_[self].unclaimed.peek().size() > 0) work(self);
      spell = 0;
    }
  }
}

/// Empties the thread's own lane from the front, and then the others from the back, so that each
/// owner's tasks stay consecutive.
void Team::work(int self) {
  const auto one = [](Range /*rest*/) { return 1; };
  for (int step = 0; step < size(); ++step) {
    Lane& lane = lanes_[(self + step) % size()];
    const auto claim = [&] {
      return step == 0 ? lane.unclaimed.claim_front(one) : lane.unclaimed.claim_back(one);
    };
    uint32_t done = 0;
    for (Range taken = claim(); taken.size() > 0; taken = claim(), ++done) {
      lane.mode.apply_to([&] { attempt(*lane.task, lane.first + taken.begin); });
    }
    if (done == 0) continue;
    lane.unfinished -= done;
    caller_bell_.ring();
  }
}

void Team::attempt(Task task, int64_t index) {
  if (failed_.load(std::memory_order_relaxed)) return;
  try {
    task(index);
  } catch (...) {
    if (!failed_.exchange(true)) failure_ = std::current_exception();
  }
}

}  // namespace sprat
