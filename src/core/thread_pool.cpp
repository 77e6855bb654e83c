#include "sprat/thread_pool.h"

#include "core/machine.h"
#include "core/team.h"
#include "core/text.h"

namespace sprat {
namespace {

constexpr int kMostThreads = 8192;

int count_threads(const ThreadPoolOptions& options) {
  int threads = options.threads;
  if (threads == 0) threads = static_cast<int>(options.cores.size());
  if (threads == 0) threads = available_threads();
  if (threads < 1 || threads > kMostThreads) {
    fail("a thread pool needs 1 to {} threads, not {}", kMostThreads, threads);
  }
  return threads;
}

std::vector<std::vector<int>> named_places(std::span<const int> cores, int threads) {
  for (const int core : cores) {
    if (core < 0 || core >= sysconf(_SC_NPROCESSORS_CONF)) {
      fail("a thread pool cannot use core {}: this machine has no such core", core);
    }
  }
  std::vector<std::vector<int>> places(threads);
  for (int thread = 0; thread < threads; ++thread) places[thread] = {cores[thread % cores.size()]};
  return places;
}

}  // namespace

struct ThreadPool::State {
  machine::Nodes nodes;
  Team::Owner team;
};

ThreadPool::ThreadPool(const ThreadPoolOptions& options) {
  const int threads = count_threads(options);
  // Each thread's cores. It would inherit the caller's, which OpenMP may have narrowed to one.
  const std::vector<std::vector<int>> places =
      options.cores.empty() ? machine::Nodes(machine::allowed_cores()).spread(threads)
                            : named_places(options.cores, threads);
  std::vector<int> cores;
  for (const std::vector<int>& place : places)
    cores.insert(cores.end(), place.begin(), place.end());
  state_ = std::make_unique<State>(State{machine::Nodes(cores), Team::make(threads)});
  for (int worker = 1; worker < threads; ++worker) {
    if (!state_->team->add_worker(places[worker]) && !options.cores.empty()) {
      fail("a thread pool cannot use core {}: this process may not run there", places[worker][0]);
    }
  }
}

ThreadPool::~ThreadPool() = default;

int ThreadPool::concurrency() const { return state_->team->size(); }
void ThreadPool::run(int64_t count, Task task) { state_->team->run(count, task); }
std::span<const int> ThreadPool::nodes() const { return state_->nodes.ids(); }
int ThreadPool::current_node() const { return state_->nodes.current(); }
void ThreadPool::wake() { state_->team->wake(); }

}  // namespace sprat
