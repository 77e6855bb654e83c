#include "cuda/pack.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <iterator>
#include <optional>

#include "cuda/scales.h"

namespace sprat::cuda {
namespace {

using Bytes = uint8_t __attribute__((vector_size(16)));
/// One word for each of the four lanes of a row pair.
using Words = uint32_t __attribute__((vector_size(16)));

constexpr int kLanesPerPair = kWarpLanes / kTileRowPairs;

/// A step of one row, as the bytes (2t, 2t+8, 2t+1, 2t+9) for each lane t.
Words step_bytes(const uint8_t* codes) {
  const auto v = load_unaligned<Bytes>(codes);
  return bits_as<Words>(
      __builtin_shufflevector(v, v, 0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15));
}

/// Word `index` of a row pair's lanes. `rows` point at the start of the chunk.
template <Code kCode>
Words lane_words(const std::array<const uint8_t*, 2>& rows, int64_t index) {
  if constexpr (bits_of(kCode) == 4) {
    const Words both = step_bytes(rows[0] + index * kStepColumns) |
                       step_bytes(rows[1] + index * kStepColumns) << 4;
    if constexpr (kCode == Code::Int4) return both;
    // E2M1 has its sign moved to the lowest bit, for the decoder's multiplication.
    return (both & 0x77777777) << 1 | (both & 0x88888888) >> 3;
  } else if constexpr (bits_of(kCode) == 8) {
    const Words codes = step_bytes(rows[index % 2] + index / 2 * kStepColumns);
    return kCode == Code::Int8 ? codes ^ 0x80808080 : codes;  // Signed, for the 8-bit MMA.
  } else if constexpr (bits_of(kCode) == 16) {
    return load_unaligned<Words>(rows[index % 2] + index / 2 * sizeof(Words));
  } else {  // Each fragment register is two words.
    const uint8_t* columns = rows[index / 2 % 2] + index / 4 * 2 * sizeof(Words);
    const auto low = load_unaligned<Words>(columns);
    const auto high = load_unaligned<Words>(columns + sizeof(Words));
    return index % 2 == 0 ? __builtin_shufflevector(low, high, 0, 2, 4, 6)
                          : __builtin_shufflevector(low, high, 1, 3, 5, 7);
  }
}

template <Code kCode>
void pack_codes(const uint8_t* codes, int64_t row_bytes, std::byte* tile) {
  constexpr int64_t kPieces = Format{kCode, 0}.code_bytes() / (kWarpLanes * kPieceBytes);
  for (int64_t pair = 0; pair < kTileRowPairs; ++pair) {
    const std::array rows{codes + 2 * pair * row_bytes, codes + (2 * pair + 1) * row_bytes};
    for (int64_t piece = 0; piece < kPieces; ++piece) {
      std::array<Words, kPieceWords> words{};
      for (int i = 0; i < kPieceWords; ++i) {
        words[i] = lane_words<kCode>(rows, piece * kPieceWords + i);
      }
      for (int t = 0; t < kLanesPerPair; ++t) {
        const Words lane_piece{words[0][t], words[1][t], words[2][t], words[3][t]};
        std::memcpy(tile + (piece * kWarpLanes + pair * kLanesPerPair + t) * kPieceBytes,
                    &lane_piece, kPieceBytes);
      }
    }
  }
}

auto code_packer(Code code) {
  switch (code) {
    case Code::Int4: return pack_codes<Code::Int4>;
    case Code::E2M1: return pack_codes<Code::E2M1>;
    case Code::Int8: return pack_codes<Code::Int8>;
    case Code::E4M3: return pack_codes<Code::E4M3>;
    case Code::F32: return pack_codes<Code::F32>;
    default: return pack_codes<Code::F16>;
  }
}

/// Normalized factors stay below twice this power of two. It is as high as fp16 weights and the
/// decoder's exponent gap allow, which leaves the most room for a row's smaller factors.
int top_exponent(Code code) {
  if (is_integer(code)) return 7;
  if (code == Code::E4M3) return 6;
  return code == Code::F32 ? 14 : 0;
}

/// Divides by the power of two that brings the largest magnitude to `top`, and returns its
/// exponent.
int normalize(std::span<float> values, int top) {
  uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, bits_as<uint32_t>(value) << 1);
  const int exponent = std::clamp(static_cast<int>(largest >> 24) - 127 - top, -126, 126);
  for (float& value : values) value *= power_of_two(-exponent);
  return exponent;
}

/// Copies half a panel's rows to every other row of a whole one.
template <class T>
void spread_rows(const std::vector<T>& half, int64_t side, std::vector<T>& whole) {
  const size_t width = half.size() / (kPanelRows / 2);
  whole.resize(2 * half.size());
  for (size_t row = 0; row < kPanelRows / 2; ++row) {
    std::copy_n(half.data() + row * width, width, whole.data() + (2 * row + side) * width);
  }
}

class Packer {
 public:
  Packer(const Segment& segment, std::span<const float> bias, RowOrder order)
      : segment_(segment), bias_(bias) {
    if (order == RowOrder::Interleaved) halves_ = segment.parts();
    // E2M1's formats differ in their scale type too, so that chooses between them.
    const auto fits = [&](Format format) {
      return format.code == segment.code() &&
             (format.code != Code::E2M1 ||
              (format.narrow_scale_type() == DType::E8M0) == (segment.scale_type() == DType::E8M0));
    };
    const int chunk = Format{segment.code(), 0}.chunk_columns();
    RunLimits limits{.shortest = chunk, .longest = chunk, .alignment = chunk};
    for (const Format format : kFormats) {
      if (fits(format) && segment.has_run_scales()) limits.shortest = format.reload_columns;
    }
    plan_ = segment.plan_columns(limits);
    const auto* format = std::ranges::find_if(kFormats, [&](Format candidate) {
      return fits(candidate) && candidate.reload_columns <= plan_.run_length;
    });
    format_index_ = static_cast<int>(format - kFormats.begin());
  }

  Format format() const { return kFormats.at(format_index_); }

  /// Nothing, if `scale_type` cannot hold every scale.
  std::optional<PackedImage> pack(DType scale_type, Executor& executor) const {
    PackedImage image{shape_for(scale_type), nullptr};
    image.data = std::make_unique_for_overwrite<std::byte[]>(image.shape.bytes);
    std::atomic<bool> exact = true;
    std::atomic<int> next_panel = 0;
    executor.run(executor.concurrency(), [&](int64_t /*worker*/) {
      Band band;
      Band half;
      for (int panel = next_panel++; panel < image.shape.panels && exact; panel = next_panel++) {
        read_panel(&Segment::read, panel, band, half);
        if (!pack_panel(panel, scale_type, band, image)) exact = false;
      }
    });
    if (!exact) return std::nullopt;
    std::ranges::copy(input_sections(), image.data.get() + image.shape.inputs_offset());
    return image;
  }

  Outline outline() const {
    Outline outline{.plan = plan_, .input_sections = input_sections()};
    DType scale_type = format().narrow_scale_type();
    Band band;
    Band half;
    for (int64_t panel = 0; panel < ceil_div(segment_.rows(), kPanelRows); ++panel) {
      // Only fp32 codes are normalized themselves.
      read_panel(format().code == Code::F32 ? &Segment::read : &Segment::read_factors, panel, band,
                 half);
      for (int64_t row = 0; row < kPanelRows; ++row) {
        outline.row_exponents.push_back(static_cast<int8_t>(normalize_row(band, row)));
      }
      const auto is_exact = [&](float scale) {
        std::array<std::byte, sizeof(float)> stored{};
        return store_scale(scale, scale_type, stored.data());
      };
      if (segment_.has_run_scales() && !std::ranges::all_of(band.scales, is_exact)) {
        scale_type = DType::F32;
      }
    }
    outline.shape = shape_for(scale_type);
    return outline;
  }

  PackedShape shape_for(DType scale_type) const {
    TileLayout tile{.run_shift = std::countr_zero(static_cast<unsigned>(plan_.run_length)),
                    .scale_bytes = segment_.has_run_scales() ? size_of(scale_type) : 0};
    tile.zeros_offset = runs_per_tile() * kTileRows * tile.scale_bytes;
    tile.factor_bytes =
        tile.zeros_offset + (segment_.has_zeros() ? runs_per_tile() * kTileRows : 0);
    tile.bytes = format().code_bytes() + tile.factor_bytes;
    PackedShape shape{.format_index = format_index_,
                      .tile = tile,
                      .rows = static_cast<int>(segment_.rows()),
                      .columns = static_cast<int>(segment_.columns()),
                      .panels = static_cast<int>(ceil_div(segment_.rows(), kPanelRows)),
                      .chunks = static_cast<int>(plan_.packed_columns / format().chunk_columns())};
    const auto append = [&shape](size_t bytes) {
      const size_t offset = bytes == 0 ? 0 : shape.bytes;
      shape.bytes += bytes;
      return offset;
    };
    const auto tile_rows = static_cast<size_t>(shape.panels) * kPanelTiles;
    append(tile_rows * shape.chunks * tile.bytes);
    shape.row_terms_offset = append(tile_rows * kTileRowPairs * sizeof(RowTerms));
    shape.source_columns_offset = append(std::span(plan_.source_columns).size_bytes());
    shape.input_scales_offset = append(segment_.input_scales().size_bytes());
    shape.declared = segment_.input_format();
    shape.grid_offset = append(shape.declared.is_quantized() ? sizeof(StoredGrid) : 0);
    shape.declared.scale = 1;
    shape.declared.zero_point = 0;
    return shape;
  }

 private:
  /// The sections that say how inputs are prepared, end to end.
  std::vector<std::byte> input_sections() const {
    std::vector<std::byte> bytes;
    const auto append = [&](auto values) {
      std::ranges::copy(std::as_bytes(values), std::back_inserter(bytes));
    };
    append(std::span(plan_.source_columns));
    append(segment_.input_scales());
    if (const InputFormat& declared = segment_.input_format(); declared.is_quantized()) {
      const StoredGrid grid{declared.scale, declared.zero_point};
      append(std::span(&grid, 1));
    }
    return bytes;
  }

  int runs_per_tile() const { return format().chunk_columns() / plan_.run_length; }

  int64_t source_row(int64_t row) const {
    if (halves_.empty() || row >= segment_.rows()) return row;
    return row / 2 + row % 2 * (segment_.rows() / 2);
  }

  void read_panel(decltype(&Segment::read) read, int64_t panel, Band& band, Band& half) const {
    const int64_t first = panel * kPanelRows;
    if (halves_.empty()) return (segment_.*read)({first, first + kPanelRows}, plan_, band);
    for (const int64_t side : {0, 1}) {
      (halves_.at(side).*read)({first / 2, (first + kPanelRows) / 2}, plan_, half);
      spread_rows(half.codes, side, band.codes);
      spread_rows(half.scales, side, band.scales);
      spread_rows(half.zeros, side, band.zeros);
      spread_rows(half.row_scales, side, band.row_scales);
    }
  }

  /// Returns the exponent that it divided out.
  int normalize_row(Band& band, int64_t row) const {
    const int top = top_exponent(format().code);
    if (segment_.has_run_scales()) {
      return normalize(std::span(band.scales).subspan(row * plan_.runs(), plan_.runs()), top);
    }
    if (format().code != Code::F32) return 0;
    // Multiplied as fp16, and with no scales to normalize.
    return normalize({reinterpret_cast<float*>(band.codes.data()) + row * plan_.packed_columns,
                      static_cast<size_t>(plan_.packed_columns)},
                     top);
  }

  /// Normalizes the band's rows in place, and stores what undoes that.
  void pack_row_terms(int64_t first_row, Band& band, const PackedImage& image) const {
    std::array<RowTerms, kPanelRows / 2> terms{};
    for (int64_t row = 0; row < kPanelRows; ++row) {
      terms[row / 2].scale[row % 2] = band.row_scales[row] * power_of_two(normalize_row(band, row));
      const int64_t source = source_row(first_row + row);
      if (source < std::ssize(bias_)) terms[row / 2].bias[row % 2] = bias_[source];
    }
    std::memcpy(image.data.get() + image.shape.row_terms_offset + first_row / 2 * sizeof(RowTerms),
                terms.data(), sizeof(terms));
  }

  /// `first` is the place in the band of the tile's first row and run.
  bool pack_factors(const Band& band, int64_t first, DType scale_type, const TileLayout& layout,
                    std::byte* factors) const {
    bool exact = true;
    for (int64_t slot = 0; slot < runs_per_tile() * kTileRows; ++slot) {
      const int64_t source = first + slot % kTileRows * plan_.runs() + slot / kTileRows;
      if (layout.scale_bytes != 0) {
        exact &= store_scale(band.scales[source], scale_type, factors + slot * layout.scale_bytes);
      }
      if (layout.has_zeros()) factors[layout.zeros_offset + slot] = std::byte{band.zeros[source]};
    }
    return exact;
  }

  bool pack_panel(int64_t panel, DType scale_type, Band& band, const PackedImage& image) const {
    pack_row_terms(panel * kPanelRows, band, image);
    const TileLayout layout = image.shape.tile;
    const int64_t chunks = image.shape.chunks;
    const int64_t row_bytes = plan_.packed_columns * unpacked_bytes(format().code);
    const int64_t code_bytes = format().code_bytes();
    const auto pack_tile_codes = code_packer(format().code);
    bool exact = true;
    for (int64_t tile = 0; tile < kPanelTiles; ++tile) {
      const int64_t row = tile * kTileRows;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        std::byte* share = image.data.get() + (panel * chunks + chunk) * kPanelTiles * layout.bytes;
        pack_tile_codes(&band.codes[row * row_bytes + chunk * (row_bytes / chunks)], row_bytes,
                        share + tile * code_bytes);
        exact &=
            pack_factors(band, row * plan_.runs() + chunk * runs_per_tile(), scale_type, layout,
                         share + kPanelTiles * code_bytes + tile * layout.factor_bytes);
      }
    }
    return exact;
  }

  const Segment& segment_;
  std::span<const float> bias_;
  std::vector<Segment> halves_;  ///< Empty in natural order.
  ColumnPlan plan_;
  int format_index_ = 0;
};

}  // namespace

PackedImage pack_image(const Segment& segment, std::span<const float> bias, Executor& executor,
                       RowOrder order) {
  const Packer packer(segment, bias, order);
  if (!segment.has_values()) {
    const bool is_wide = segment.scale_type() == DType::F32;
    return {packer.shape_for(is_wide ? DType::F32 : packer.format().narrow_scale_type()), nullptr};
  }
  // Scales that need fp32 nearly always show it in the first rows, so little is packed twice.
  for (DType scale_type = packer.format().narrow_scale_type();; scale_type = DType::F32) {
    if (std::optional<PackedImage> image = packer.pack(scale_type, executor)) {
      return std::move(*image);
    }
  }
}

Outline outline_image(const Segment& segment, RowOrder order) {
  return Packer(segment, {}, order).outline();
}

}  // namespace sprat::cuda
