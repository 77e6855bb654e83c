#pragma once

#include <atomic>
#include <thread>

#include "support/any_moe.h"

namespace sprat::test {

/// One thread that can be told to fail, or to stall.
struct UnreliableExecutor final : Executor {
  int concurrency() const override { return 2; }

  void run(int64_t count, Task task) override {
    while (stalls) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (fails) throw Error("the disk is on fire");
    for (int64_t index = 0; index < count; ++index) task(index);
  }

  std::atomic<bool> fails = false;
  std::atomic<bool> stalls = false;
};

inline bool is_all_nan(const Matrix& y) {
  return std::ranges::all_of(y.values(), [](float value) { return std::isnan(value); });
}

inline bool is_listed(std::span<const int32_t> experts, int64_t id) {
  return std::ranges::find(experts, id) != experts.end();
}

/// The reference's results for layers that defer, each on an input of its own.
struct DeferredChain {
  /// `on_gpu` are never deferred, nor is anything if `deferred` is 0.
  std::vector<double> next(std::span<const Expert> experts, const Matrix& x, const Routes& routes,
                           int64_t deferred, std::span<const int32_t> on_gpu = {}) {
    Routes now = routes;
    Routes later = routes;
    const std::vector<float> weights = routes.weights.values();
    const int64_t top_k = routes.top_k();
    for (int64_t token = 0; token < x.rows; ++token) {
      std::vector<int64_t> order(top_k);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, {}, [&](int64_t slot) { return weights[token * top_k + slot]; });
      for (int64_t rank = 0; rank < top_k; ++rank) {
        const bool is_late = rank < deferred && !is_listed(on_gpu, routes.id(token, order[rank]));
        (is_late ? now : later).set_id(token, order[rank], -1);
      }
    }
    const MoeOptions options{.activations = Activations::Wide};
    std::vector<double> y = reference::moe(experts, x.view(), now.view(), options);
    if (!late.empty()) add_to(y, late);
    late = reference::moe(experts, x.view(), later.view(), options);
    return y;
  }

  std::vector<double> late;
};

}  // namespace sprat::test
