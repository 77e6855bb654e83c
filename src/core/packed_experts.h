#pragma once

#include <cmath>

#include "core/call_checks.h"
#include "sprat/moe.h"

namespace sprat {

/// Among how many experts the routes are spread, of which a layer holds `held`.
inline int64_t routed_experts(int64_t held, const MoeOptions& options) {
  return std::llround(static_cast<double>(held) / options.route_share);
}

/// For a part of a layer that holds some of its experts.
inline MoeOptions options_for_share(MoeOptions options, int64_t held, int64_t experts) {
  options.route_share *= static_cast<double>(held) / static_cast<double>(experts);
  options.hybrid = {};
  return options;
}

inline Routing rows_of(const Routing& routing, Range tokens) {
  return {rows_of(routing.ids, tokens), rows_of(routing.weights, tokens)};
}

/// A layer's experts, packed for one device with one set of options: all that `Moe` knows of a
/// device. `Moe` has checked every argument, and passes at least one token and one route.
class PackedExperts {
 public:
  virtual ~PackedExperts() = default;

  // These are as in `Moe`.
  virtual size_t nbytes() const = 0;
  virtual size_t workspace_bytes(int64_t tokens, int64_t top_k) const = 0;
  virtual MoeLaunch launch(int64_t tokens, int64_t top_k, DType dtype) const = 0;
  virtual void forward(const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
                       const RunContext& context) const = 0;
};

}  // namespace sprat
