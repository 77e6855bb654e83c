#pragma once

// The packed layout that every instruction set reads.
//
// A weight is a sequence of panels of 64 rows, and a panel is one stream, read front to back:
//
//     panel  = run ... run, fp32 row scales [64], fp32 bias [64] if there is one
//     run    = header, word [64] ... word [64]
//     header = scales [64] in their stored type, zero points [64] as bytes; either may be absent
//
// A word is 32 bits of one row: 8, 4, 2 or 1 adjacent codes. A vector of any width therefore holds
// one row in each lane, and no sum ever crosses lanes. Byte b of a word of 4-bit codes has column b
// in its low half and column b + 4 in its high half, so one mask yields four adjacent columns.

#include <cstdint>

#include "sprat/scheme.h"

namespace sprat::cpu {

inline constexpr int kPanelRows = 64;
inline constexpr int kWordBytes = 4;
/// One word of each row of a panel.
inline constexpr int kSliceBytes = kPanelRows * kWordBytes;

inline constexpr int kShortestRun = 16;
inline constexpr int kLongestRun = 128;
/// The run length of rows that have one scale: longer than any row.
inline constexpr int kEndlessRun = 1 << 30;

struct HeaderFormat {
  int scale_bytes = 0;  ///< Of all rows; 0 where the row scales say it all.
  DType scale_type = DType::F32;
  bool has_zeros = false;

  friend bool operator==(const HeaderFormat&, const HeaderFormat&) = default;
};

struct Layout {
  Code code = Code::BF16;
  bool has_bias = false;
  HeaderFormat header;
  int header_bytes = 0;
  int run_length = 0;    ///< A power of two. The last run may be shorter.
  int column_bytes = 0;  ///< Of one column of a panel.
  int64_t rows = 0;
  int64_t columns = 0;     ///< Packed columns, a multiple of `kShortestRun`.
  int64_t runs_bytes = 0;  ///< Of all runs of a panel; its row scales follow.
  int64_t panel_bytes = 0;

  friend bool operator==(const Layout&, const Layout&) = default;
};

}  // namespace sprat::cpu
