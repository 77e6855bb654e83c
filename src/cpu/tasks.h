#pragma once

// What the schedules have in common: how much work is worth a thread, and how to cut it.

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "sprat/executor.h"
#include "sprat/tensor.h"

namespace sprat::cpu {

/// Less work than this is done before another thread could start: inputs to prepare, and weights
/// times tokens to multiply.
inline constexpr int64_t kLeastInputsPerThread = 4096;
inline constexpr int64_t kLeastProductsPerThread = int64_t{1} << 18;
/// Reading a weight from memory takes about as long as multiplying it by this many tokens.
inline constexpr int64_t kMemoryCostTokens = 4;
/// Claiming work costs little beside this many products.
inline constexpr int64_t kProductsPerClaim = int64_t{1} << 20;
/// With this many items of work each, threads finish close enough together.
inline constexpr int64_t kItemsPerThread = 3;
/// Each block of tokens reads the weights again, so it must have enough to do meanwhile.
inline constexpr int64_t kLeastBlockTiles = 4;

/// Part `index` of [0, count), cut evenly into `parts`.
inline Range share_of(int64_t count, int64_t parts, int64_t index) {
  return {count * index / parts, count * (index + 1) / parts};
}

/// What `range` has of the `size` indices from `first`, counted from there. Its size may be
/// negative.
inline Range part_within(Range range, int64_t first, int64_t size) {
  return {std::max<int64_t>(range.begin - first, 0), std::min(range.end - first, size)};
}

inline int64_t node_count(const Executor& executor) {
  return std::max<int64_t>(std::ssize(executor.nodes()), 1);
}

/// The panels of a weight that lie on one memory node.
inline Range node_panels(int64_t panels, int64_t nodes, int64_t node) {
  return share_of(panels, nodes, node);
}

/// What a pass over weights costs for each weight, in tokens.
inline int64_t pass_cost(int64_t tokens) { return std::max(tokens, kMemoryCostTokens); }

/// How many panels to claim at once, if one costs that many products.
inline int64_t panels_per_claim(int64_t products) { return ceil_div(kProductsPerClaim, products); }

inline const std::byte* row_of(const ConstMatrixView& matrix, int64_t row) {
  return static_cast<const std::byte*>(matrix.data) +
         row * matrix.row_stride * size_of(matrix.dtype);
}

inline std::byte* row_of(const MatrixView& matrix, int64_t row) {
  return static_cast<std::byte*>(matrix.data) + row * matrix.row_stride * size_of(matrix.dtype);
}

}  // namespace sprat::cpu
