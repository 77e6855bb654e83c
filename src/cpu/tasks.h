#pragma once

// What the schedules have in common: how much work is worth a thread, and how to cut it.

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/arithmetic.h"
#include "sprat/executor.h"
#include "sprat/tensor.h"

namespace sprat::cpu {

/// Less work than this is done before another thread could start: inputs to prepare, and weights
/// times tokens to multiply.
inline constexpr int64_t kLeastInputsPerThread = 4096;
inline constexpr int64_t kLeastProductsPerThread = int64_t{1} << 18;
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

/// Calls `body(range)` over parts of [0, total). Each thread claims 2/3 of its share of the rest,
/// so the first parts are long streams, and the last, of `least`, let all threads finish together.
template <class Body>
void run_shrinking(Executor& executor, int64_t threads, int64_t total, int64_t least, Body body) {
  if (threads <= 1) return body(Range{0, total});
  std::atomic<int64_t> claimed = 0;
  executor.run(threads, [&](int64_t /*thread*/) {
    for (int64_t begin = claimed.load(); begin < total;) {
      const int64_t share = ceil_div(2 * (total - begin), 3 * threads);
      const int64_t end = std::min(begin + std::max(share, least), total);
      if (!claimed.compare_exchange_weak(begin, end)) continue;
      body(Range{begin, end});
      begin = claimed.load();
    }
  });
}

inline const std::byte* row_of(const ConstMatrixView& matrix, int64_t row) {
  return static_cast<const std::byte*>(matrix.data) +
         row * matrix.row_stride * size_of(matrix.dtype);
}

inline std::byte* row_of(const MatrixView& matrix, int64_t row) {
  return static_cast<std::byte*>(matrix.data) + row * matrix.row_stride * size_of(matrix.dtype);
}

}  // namespace sprat::cpu
