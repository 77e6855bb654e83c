#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "core/packed_experts.h"

namespace sprat::hybrid {

/// One layer's part in a chain of layers that each leave their lightest CPU routes for later. The
/// GPU goes on without them, and their sum is added to the next layer's output. A layer with no
/// next one defers nothing, so nothing is ever lost.
class Deferral {
 public:
  /// Longer calls are prompts, where the CPU has no idle time to fill.
  static constexpr int64_t kMostTokens = 32;

  /// From now on, the `routes` lightest of each token's routes go to `next`, if they are the CPU's.
  /// With 0, none do. Neither layer may be running.
  void link(std::shared_ptr<Deferral> next, int routes, int64_t hidden);

  /// Whether such a call gives or takes late routes, and must therefore come to the CPU whole.
  bool applies_to(int64_t tokens) const { return is_linked_ && tokens <= kMostTokens; }

  /// Fills `y` as `experts.forward` would, less this layer's late routes and with the previous
  /// one's. Then it calls `answer`, and only then works on the late routes. Only a call
  /// that `is_short` has late routes; a short pass of a longer call has none.
  void run(const PackedExperts& experts, const ConstMatrixView& x, const Routing& routing,
           const MatrixView& y, const RunContext& context, bool is_short, Task answer);

 private:
  void split(const Routing& routing);
  void add_late_sums(const MatrixView& y);

  std::atomic<bool> is_linked_ = false;
  std::shared_ptr<Deferral> next_;
  int routes_ = 0;
  std::vector<int32_t> prompt_ids_;
  std::vector<int32_t> late_ids_;

  // From the previous layer. A last row of scratch follows the sums.
  std::vector<float> late_sums_;
  int64_t late_tokens_ = 0;
};

}  // namespace sprat::hybrid
