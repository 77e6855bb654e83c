#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "cpu/moe/layer.h"
#include "hybrid/deferral.h"
#include "hybrid/dispatcher.h"
#include "hybrid/mailbox.h"

namespace sprat::hybrid {

/// The CPU's side of a hybrid layer: it answers each request in a mailbox. A call that fails is
/// answered too, with NaN.
class HostHalf final : private Dispatcher::Client {
 public:
  struct Usage {
    int64_t calls = 0;
    double seconds = 0;
  };

  /// `mailbox` outlives this, and is aligned for a `Mailbox`.
  HostHalf(std::string name, std::unique_ptr<cpu::ExpertLayer> experts, int64_t hidden,
           std::span<std::byte> mailbox, std::shared_ptr<Dispatcher> dispatcher,
           std::shared_ptr<Deferral> deferral);
  HostHalf(const HostHalf&) = delete;
  HostHalf& operator=(const HostHalf&) = delete;
  ~HostHalf() override;

  const std::string& name() const { return name_; }
  Dispatcher& dispatcher() const { return *dispatcher_; }
  const Deferral& deferral() const { return *deferral_; }
  const cpu::ExpertLayer& experts() const { return *experts_; }

  // The dispatcher is paused for these two.
  Usage& usage() { return usage_; }
  void replace(std::unique_ptr<cpu::ExpertLayer> experts) { experts_ = std::move(experts); }

  /// Throws if a call has failed since the last time that it did. It does not wait for any.
  void check();

 private:
  bool serve() override;
  void work(Request request, const Letter& letter, Task answer);

  std::string name_;
  std::unique_ptr<cpu::ExpertLayer> experts_;
  int64_t hidden_;
  std::span<std::byte> memory_;
  Mailbox& mailbox_;
  std::shared_ptr<Dispatcher> dispatcher_;
  std::shared_ptr<Deferral> deferral_;
  uint32_t last_number_ = 0;
  Usage usage_;

  std::mutex failure_mutex_;
  std::exception_ptr failure_;
};

}  // namespace sprat::hybrid
