#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "core/segment.h"
#include "cuda/layout.h"

namespace sprat::cuda {

inline constexpr size_t kPanelTermsBytes = sizeof(RowTerms) * kPanelRows / 2;

/// The extents of a packed weight, and where its sections lie. Tiles come first.
struct PackedShape {
  int format_index = 0;  ///< In `kFormats`.
  TileLayout tile;
  int rows = 0;
  int columns = 0;  ///< Before packing.
  int panels = 0;
  int chunks = 0;
  /// In each panel, the even rows have the same scales, and so have the odd ones.
  bool has_panel_scales = false;
  size_t row_terms_offset = 0;
  size_t source_columns_offset = 0;  ///< 0 in natural order.
  size_t input_scales_offset = 0;    ///< 0 if there are none.
  size_t grid_offset = 0;            ///< Of a `StoredGrid`; 0 unless inputs are rounded.
  size_t bytes = 0;
  InputFormat declared{};  ///< Without what the `StoredGrid` holds.

  Format format() const { return kFormats.at(format_index); }
  int packed_columns() const { return chunks * format().chunk_columns(); }
  /// Of a panel's tiles.
  size_t panel_bytes() const { return size_t{kPanelTiles} * chunks * tile.bytes; }
  /// Whether inputs of that type come with a scale for each chunk.
  bool has_chunk_scales(Operand operand) const {
    return operand == Operand::E4M3 && declared.scaling == InputFormat::Scaling::PerGroup;
  }
  /// Of the sections that follow the row terms, which all say how inputs are prepared.
  constexpr size_t inputs_offset() const { return row_terms_offset + panels * kPanelTermsBytes; }
  /// From one image to the next: each starts on a whole cache line.
  size_t stride() const { return round_up<size_t>(bytes, 256); }
  friend bool operator==(const PackedShape&, const PackedShape&) = default;
};

enum class RowOrder : uint8_t {
  Natural,
  /// Row i of the first of two parts is followed by row i of the second, so that one lane has both.
  Interleaved,
};

/// What an image is made from. An image is the bytes of one weight on the GPU.
struct ImageSource {
  Segment segment;
  std::vector<float> bias{};  ///< In the segment's order; may be short or empty.
  RowOrder order = RowOrder::Natural;
};

/// What an image has beyond the weight's codes, factors and bias. With it, the image can be made
/// from the CPU's layout, and turned back.
struct Outline {
  PackedShape shape{};
  ColumnPlan plan;
  std::vector<int8_t> row_exponents{};    ///< Divided out of each row's scales; for whole panels.
  std::vector<std::byte> input_sections;  ///< The image's bytes from `inputs_offset`.
};

/// Makes an image, a panel at a time.
class Packer {
 public:
  /// A thread's own.
  struct Scratch {
    Band band;
    Band half;
    std::vector<std::byte> stored_scales;
  };

  /// Scales are narrow unless the first panel needs them wide, which nearly always settles it.
  explicit Packer(ImageSource source);

  const PackedShape& shape() const { return shape_; }
  bool has_values() const { return source_.segment.has_values(); }

  /// Stores scales in fp32 from now on, which changes the shape.
  void widen_scales();

  /// Writes a panel's tiles and row terms. Returns false if the scales have to be widened. Safe to
  /// call from several threads.
  bool pack_panel(int panel, std::byte* tiles, std::byte* row_terms, Scratch& scratch) const;

  /// The image's bytes from `inputs_offset`.
  std::vector<std::byte> input_sections() const;

  /// Reads every scale, and so settles the shape.
  Outline outline();

 private:
  bool fits(Format format) const;
  void choose_shape();
  ScaleType scale_type() const;
  std::array<int8_t, kPanelRows> scan_panel(int panel, Scratch& scratch);
  void read_panel(decltype(&Segment::read) read, int64_t panel, Scratch& scratch) const;
  int normalize_row(Band& band, int64_t row) const;
  void pack_row_terms(int64_t first_row, Band& band, std::byte* out) const;
  bool pack_factors(Scratch& scratch, std::byte* tiles) const;

  ImageSource source_;
  std::vector<Segment> halves_;  ///< Empty in natural order.
  ColumnPlan plan_;
  PackedShape shape_;
  bool has_wide_scales_ = false;
};

}  // namespace sprat::cuda
