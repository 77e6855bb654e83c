#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "core/segment.h"
#include "cuda/layout.h"

namespace sprat::cuda {

/// The extents of a packed weight, and where its sections lie. Tiles come first.
struct PackedShape {
  int format_index = 0;  ///< In `kFormats`.
  TileLayout tile;
  int rows = 0;
  int columns = 0;  ///< Before packing.
  int panels = 0;
  int chunks = 0;
  size_t row_terms_offset = 0;
  size_t source_columns_offset = 0;  ///< 0 in natural order.
  size_t input_scales_offset = 0;    ///< 0 if there are none.
  size_t grid_offset = 0;            ///< Of a `StoredGrid`; 0 unless inputs are rounded.
  size_t bytes = 0;
  InputFormat declared{};  ///< Without what the `StoredGrid` holds.

  Format format() const { return kFormats.at(format_index); }
  int packed_columns() const { return chunks * format().chunk_columns(); }
  /// Of the sections that follow the row terms, which all say how inputs are prepared.
  constexpr size_t inputs_offset() const {
    return row_terms_offset + sizeof(RowTerms) * panels * kPanelRows / 2;
  }
  /// From one image to the next: each starts on a whole cache line.
  size_t stride() const { return round_up<size_t>(bytes, 256); }
  friend bool operator==(const PackedShape&, const PackedShape&) = default;
};

/// The bytes that go to the GPU, in host memory.
struct PackedImage {
  PackedShape shape;
  std::unique_ptr<std::byte[]> data;  ///< Null for a segment without values.
};

enum class RowOrder : uint8_t {
  Natural,
  /// Row i of the first of two parts is followed by row i of the second, so that one lane has both.
  Interleaved,
};

/// `bias` is in the segment's order, and may be short or empty.
PackedImage pack_image(const Segment& segment, std::span<const float> bias, Executor& executor,
                       RowOrder order = RowOrder::Natural);

/// What an image has beyond the weight's codes, factors and bias. With it, the image can be made
/// from the CPU's layout, and turned back.
struct Outline {
  PackedShape shape{};
  ColumnPlan plan;
  std::vector<int8_t> row_exponents{};    ///< Divided out of each row's scales; for whole panels.
  std::vector<std::byte> input_sections;  ///< The image's bytes from `inputs_offset`.
};

/// Reads the segment's scales, and on one thread.
Outline outline_image(const Segment& segment, RowOrder order);

}  // namespace sprat::cuda
