#pragma once

#include <cstddef>
#include <memory>
#include <span>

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
  size_t bytes = 0;

  Format format() const { return kFormats.at(format_index); }
  int packed_columns() const { return chunks * format().chunk_columns(); }
};

/// The bytes that go to the GPU, in host memory.
struct PackedImage {
  PackedShape shape;
  std::unique_ptr<std::byte[]> data;
};

PackedImage pack_image(const Segment& segment, std::span<const float> bias, Executor& executor);

}  // namespace sprat::cuda
