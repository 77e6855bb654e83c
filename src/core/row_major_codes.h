#pragma once

#include <memory>

#include "sprat/weight.h"

namespace sprat {

/// Each row is a little-endian stream of bits, in which code k is bits [k * bits, (k + 1) * bits).
struct RowMajorLayout {
  int bits = 8;  ///< 2, 3, 4, 8, 16 or 32.
  int64_t row_bytes = 0;
  int64_t first_byte = 0;
  /// Codes of up to 8 bits are two's complement; flipping their top bit makes them unsigned.
  bool is_signed = false;
};

/// The caller has checked that `tensor` holds every row that will be read.
std::shared_ptr<const CodeSource> row_major_codes(Tensor tensor, RowMajorLayout layout);

}  // namespace sprat
