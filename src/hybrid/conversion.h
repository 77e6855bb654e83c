#pragma once

// Turns experts from the CPU's packed layout into the GPU's, and back, without changing a bit. Both
// were packed by one column plan, so a packed column is the same column in each.
//
// The threads share nothing, so the tests can run them on the host too.

#include "cpu/layout.h"
#include "cuda/layout.h"

namespace sprat::hybrid {

enum class Direction : uint8_t { ToGpu, ToCpu };

/// One image of each expert in a batch. The grid is (chunks, panel, expert).
struct Conversion {
  /// A block converts this many of a panel's chunks, each with a thread for every row.
  static constexpr int kBlockChunks = 4;

  /// A CPU weight, and where it lies in an expert's slot.
  struct Source {
    cpu::Layout layout;
    int64_t offset = 0;
  };
  Source sources[2];  ///< Of the even and the odd rows, if they are interleaved; otherwise one.
  bool is_interleaved = false;

  cuda::Format format{};
  cuda::TileLayout tile;
  int panels = 0;
  int chunks = 0;
  int64_t row_terms_offset = 0;
  int64_t inputs_offset = 0;
  int64_t inputs_bytes = 0;
  /// In an expert's outline: the rows' exponents, and then the input sections.
  int64_t outline_offset = 0;

  /// One of these for each expert, evenly spaced.
  struct Array {
    std::byte* first = nullptr;
    int64_t stride = 0;

    constexpr std::byte* operator[](int index) const { return first + index * stride; }
  };
  Array slots;
  Array outlines;
  Array images;

  static const void* kernel(Direction direction);
};

}  // namespace sprat::hybrid
