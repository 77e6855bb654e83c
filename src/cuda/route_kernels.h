#pragma once

// The small kernels around a mixture-of-experts layer's products.

#include "cuda/routes.h"
#include "sprat/activation.h"

namespace sprat::cuda {

/// How an expert's slots are cut into groups: wide ones, and narrow ones for a short remainder.
struct Grouping {
  int wide_slots = 1;
  int narrow_slots = 0;  ///< 0 if there are no narrow groups.

  struct Counts {
    int wide;
    int narrow;
  };

  constexpr Counts cut(int slots) const {
    const int rest = slots % wide_slots;
    const int narrow = rest > 0 && rest <= narrow_slots ? 1 : 0;
    return {slots / wide_slots + (rest > narrow_slots ? 1 : 0), narrow};
  }
};

/// One block gives each route a slot, and lists the groups. The order of the experts, and of an
/// expert's routes, varies from run to run; no result depends on it.
struct Sorting {
  static constexpr int kThreads = 1024;

  Routes routes;
  int tokens = 0;
  Grouping grouping;
  int32_t* slots = nullptr;
  int32_t* slot_tokens = nullptr;  ///< May be null.
  Group* wide_list = nullptr;
  Group* narrow_list = nullptr;
  int most_wide = 0;
  int most_narrow = 0;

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

/// Copies each token to the slots of its routes: all of the prepare stage that 16-bit tokens need,
/// at one read for each. The grid is (token, columns).
struct Scattering {
  const std::byte* tokens = nullptr;
  int64_t stride_bytes = 0;
  int row_bytes = 0;  ///< A multiple of 16, and the stride of `out`.
  const int32_t* slots = nullptr;
  int top_k = 0;
  std::byte* out = nullptr;

  static const void* kernel();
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
