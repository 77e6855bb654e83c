#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "sprat/hybrid.h"

namespace sprat::hybrid {

/// The thread that watches the mailboxes of hybrid layers and serves one call at a time, as thread
/// 0 of their executor. It never calls CUDA, so nothing that a GPU waits for can wait for a GPU.
///
/// A graph's replay runs no host code that could wake it. So it spins while calls keep coming, and
/// then naps between looks, for a small share of the time that it has been idle.
class Dispatcher {
 public:
  class Client {
   public:
    virtual ~Client() = default;
    /// Serves a call if one is waiting. It must not throw.
    virtual bool serve() = 0;
  };

  /// The one that all layers with these threads or this executor share.
  static std::shared_ptr<Dispatcher> shared(const HybridOptions& options);

  explicit Dispatcher(const HybridOptions& options);
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;
  ~Dispatcher();

  Executor& executor() const { return *executor_; }

  void add(Client& client);
  void remove(Client& client);

  /// Waits for the call in progress. No other starts for as long as the lock is held.
  std::unique_lock<std::mutex> pause();

  /// Ends a nap. It does not block.
  void expect_call();

  /// For the client that is being served: memory that is kept, and grows to the largest call's.
  std::span<std::byte> scratch(size_t bytes);

 private:
  void watch();
  bool serve_all();

  ThreadPoolOptions asked_;
  std::shared_ptr<Executor> executor_;
  bool has_own_pool_;
  std::shared_ptr<void> scratch_;
  size_t scratch_bytes_ = 0;

  std::mutex mutex_;  ///< Held by the thread, except in naps and between spells of spinning.
  std::condition_variable alarm_;
  std::vector<Client*> clients_;
  bool stops_ = false;
  std::atomic<int> pausers_ = 0;
  std::atomic<bool> expects_call_ = false;
  std::thread thread_;
};

}  // namespace sprat::hybrid
