#pragma once

// The small kernels around a mixture-of-experts layer's products.

#include "core/arithmetic.h"
#include "cuda/routes.h"
#include "sprat/activation.h"

namespace sprat::cuda {

/// How an expert's slots are cut into groups: as few as possible, and nearly equal.
struct Grouping {
  int most_slots = 1;
  int granule = 1;  ///< All but an expert's last group have a multiple of this many slots.

  constexpr int groups(int slots) const { return ceil_div(slots, most_slots); }
  /// Of group `index`. The first groups take the granules that are left over.
  constexpr int size(int slots, int index) const {
    const int granules = ceil_div(slots, granule);
    return (granules + groups(slots) - 1 - index) / groups(slots) * granule;
  }
};

/// Gives each route a slot, and lists the groups, the largest first, so that blocks that take turns
/// at them finish together. Every block counts all routes, and then places its own share. The order
/// of an expert's routes varies from run to run; no result depends on it.
struct Sorting {
  static constexpr int kThreads = 1024;
  static constexpr int kMostBlocks = 32;

  Routes routes;
  int tokens = 0;
  int block_tokens = 0;
  Grouping grouping;
  int32_t* slots = nullptr;
  int32_t* slot_tokens = nullptr;
  Group* list = nullptr;
  int most_groups = 0;

  static const void* kernel();
};

/// Threads in a block of the kernels below, and the columns that each takes. Rows of bf16 between
/// the stages are padded to a multiple of those columns.
inline constexpr int kRowThreads = 128;
inline constexpr int kThreadColumns = 8;

/// A layer's output, of any float type, stride and alignment.
struct OutputRows {
  std::byte* data = nullptr;
  int64_t stride_bytes = 0;
  DType dtype = DType::BF16;
  int columns = 0;
  bool stores_pieces = false;  ///< Each thread's columns are whole and aligned.

  constexpr std::byte* at(int row, int column) const {
    return data + row * stride_bytes + column * size_of(dtype);
  }
};

/// Applies the activation to every slot's row. The grid's x covers the pieces of all rows.
struct Activating {
  Activation activation;
  const uint16_t* gate = nullptr;  ///< Null if there is none, or if it alternates with `up`.
  const uint16_t* up = nullptr;
  bool is_interleaved = false;
  int64_t stride = 0;  ///< Of both, in elements.
  uint16_t* out = nullptr;
  int row_pieces = 0;
  int slots = 0;

  static const void* kernel();
};

/// Sums each token's routes, in the order of its choices. The grid is (token, columns).
struct Combining {
  Routes routes;  ///< With no weights, each counts once.
  const uint16_t* products = nullptr;
  int64_t product_stride = 0;  ///< In elements.
  OutputRows out;
  bool accumulates = false;  ///< Adds to `out`, which is fp32 and in pieces.

  static const void* kernel();
};

}  // namespace sprat::cuda
