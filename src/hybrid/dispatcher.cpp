#include "hybrid/dispatcher.h"

#include <algorithm>
#include <chrono>

#include "core/machine.h"
#include "core/waiting.h"

namespace sprat::hybrid {
namespace {

using Clock = std::chrono::steady_clock;

/// Longer than the gap between two steps of decoding.
constexpr std::chrono::milliseconds kSpinTime{10};
/// After each, other threads are offered the core.
constexpr std::chrono::microseconds kSpell{50};
constexpr std::chrono::milliseconds kLongestNap{2};
constexpr int kIdleTimePerNap = 16;

std::shared_ptr<Executor> new_pool(ThreadPoolOptions options) {
  // The thread that launches kernels, and spins until they finish, needs a core too.
  if (options.threads == 0 && options.cores.empty()) {
    options.threads = std::max(available_threads() - 1, 1);
  }
  return std::make_shared<ThreadPool>(options);
}

}  // namespace

std::shared_ptr<Dispatcher> Dispatcher::shared(const HybridOptions& options) {
  static std::mutex mutex;
  static std::vector<std::weak_ptr<Dispatcher>> living;
  const std::scoped_lock lock(mutex);
  std::erase_if(living, [](const auto& dispatcher) { return dispatcher.expired(); });
  for (const auto& candidate : living) {
    auto found = candidate.lock();
    if (!found) continue;
    const bool is_same_pool = found->has_own_pool_ &&
                              found->asked_.cores == options.threads.cores &&
                              found->asked_.threads == options.threads.threads;
    if (options.executor ? found->executor_ == options.executor : is_same_pool) return found;
  }
  auto dispatcher = std::make_shared<Dispatcher>(options);
  living.push_back(dispatcher);
  return dispatcher;
}

Dispatcher::Dispatcher(const HybridOptions& options)
    : asked_(options.threads),
      executor_(options.executor ? options.executor : new_pool(asked_)),
      has_own_pool_(!options.executor) {
  // It would inherit the one core to which OpenMP may have bound this thread.
  const std::vector<int> cores =
      asked_.cores.empty() ? machine::allowed_cores() : std::vector{asked_.cores.front()};
  thread_ = std::thread([this] { watch(); });
  machine::confine(thread_.native_handle(), cores);
}

Dispatcher::~Dispatcher() {
  {
    const auto paused = pause();
    stops_ = true;
  }
  alarm_.notify_one();
  thread_.join();
}

void Dispatcher::add(Client& client) {
  const auto paused = pause();
  clients_.push_back(&client);
}

void Dispatcher::remove(Client& client) {
  const auto paused = pause();
  std::erase(clients_, &client);
}

std::unique_lock<std::mutex> Dispatcher::pause() {
  ++pausers_;
  std::unique_lock lock(mutex_);
  --pausers_;
  return lock;
}

void Dispatcher::expect_call() {
  // Without the lock the alarm can be missed, which costs one nap.
  if (!expects_call_.exchange(true)) alarm_.notify_one();
}

std::span<std::byte> Dispatcher::scratch(size_t bytes) {
  if (bytes > scratch_bytes_) {
    scratch_ = allocate(bytes, Device::cpu());
    scratch_bytes_ = bytes;
  }
  return {static_cast<std::byte*>(scratch_.get()), bytes};
}

bool Dispatcher::serve_all() {
  bool served = false;
  for (Client* client : clients_) served |= client->serve();
  return served;
}

void Dispatcher::watch() {
  std::unique_lock lock(mutex_);
  for (auto last_call = Clock::now() - kSpinTime; !stops_;) {
    const auto idle = Clock::now() - last_call;
    bool served = false;
    if (idle < kSpinTime) {
      const auto is_needed = [&] {
        served = serve_all();
        return served || pausers_ != 0;
      };
      spin_until(is_needed, kSpell);
      if (!served || pausers_ != 0) {
        lock.unlock();
        do std::this_thread::yield();
        while (pausers_ != 0);
        lock.lock();
      }
    } else {
      alarm_.wait_for(lock, std::min<Clock::duration>(idle / kIdleTimePerNap, kLongestNap));
      served = serve_all();
    }
    if (expects_call_.exchange(false) || served) last_call = Clock::now();
  }
}

}  // namespace sprat::hybrid
