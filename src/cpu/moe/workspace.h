#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/moe/expert_weights.h"
#include "cpu/moe/routes.h"

namespace sprat::cpu {

/// Up to this many routes of a chunk can keep their outputs until all are there.
inline constexpr int64_t kMostStoredRoutes = 256;

/// The bytes that a token or a route takes in each part of the workspace, in any call of a layer.
struct Strides {
  Strides(const KernelSet& kernels, const ExpertWeights& weights);

  int64_t sums;
  int64_t values;  ///< Outputs of gate or of up.
  int64_t up_records = 0;
  int64_t down_records = 0;
  int64_t scratch = 0;
};

/// Equal rows of a workspace.
struct Strip {
  std::byte* data = nullptr;
  int64_t stride = 0;

  template <class T = std::byte>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(data + index * stride);
  }
};

/// The parts of one chunk's workspace.
struct Workspace {
  /// With null `memory`, it only measures.
  Workspace(const Strides& strides, int64_t tokens, int64_t top_k, std::byte* memory);

  int64_t bytes = 0;

  // A row for each route.
  Strip routes;
  Strip blocks;
  Strip down_records;
  Strip outputs;  ///< For `kMostStoredRoutes` at most; used as [panels, routes, `kPanelRows`].

  // A row for each token.
  Strip token_records;
  Strip sums;  ///< Used as [panels, tokens, `kPanelRows`].

  /// A slot holds a route on its way up. Routes take turns in them, so they stay in the caches.
  int64_t slots;
  Strip scratch;
  Strip up_records;
  Strip gate_records;
  Strip ups;
  Strip gates;
};

}  // namespace sprat::cpu
