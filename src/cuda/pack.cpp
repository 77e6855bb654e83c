#include "cuda/pack.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <iterator>

#include "cuda/e2m1_bits.h"
#include "cuda/scales.h"

namespace sprat::cuda {
namespace {

using Bytes = uint8_t __attribute__((vector_size(16)));
/// One word for each of the four lanes of a row pair.
using Words = uint32_t __attribute__((vector_size(16)));

using Halves = uint64_t __attribute__((vector_size(16)));

constexpr int kLanesPerPair = kWarpLanes / kTileRowPairs;

// Every shuffle here zips two vectors, which is one instruction on any CPU. Others would be done a
// byte at a time.

/// A step of one row, as the bytes (2t, 2t+8, 2t+1, 2t+9) for each lane t.
Words step_bytes(const uint8_t* codes) {
  const auto low = bits_as<Bytes>(Halves{load_unaligned<uint64_t>(codes), 0});
  const auto high = bits_as<Bytes>(Halves{load_unaligned<uint64_t>(codes + sizeof(uint64_t)), 0});
  return bits_as<Words>(
      __builtin_shufflevector(low, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
}

/// Two rounds of this transpose four vectors.
void zip(Words (&words)[kPieceWords]) {
  const auto [a, b, c, d] = words;
  words[0] = __builtin_shufflevector(a, c, 0, 4, 1, 5);
  words[1] = __builtin_shufflevector(a, c, 2, 6, 3, 7);
  words[2] = __builtin_shufflevector(b, d, 0, 4, 1, 5);
  words[3] = __builtin_shufflevector(b, d, 2, 6, 3, 7);
}

/// Word `index` of a row pair's lanes. `rows` point at the start of the chunk.
template <Code kCode>
Words lane_words(const std::array<const uint8_t*, 2>& rows, int64_t index) {
  if constexpr (bits_of(kCode) == 4) {
    const Words both = step_bytes(rows[0] + index * kStepColumns) |
                       step_bytes(rows[1] + index * kStepColumns) << 4;
    return kCode == Code::Int4 ? both : spread_e2m1(both);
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
      Words words[kPieceWords];
      for (int i = 0; i < kPieceWords; ++i) {
        words[i] = lane_words<kCode>(rows, piece * kPieceWords + i);
      }
      zip(words);
      zip(words);
      std::memcpy(tile + (piece * kWarpLanes + pair * kLanesPerPair) * kPieceBytes, words,
                  sizeof(words));
    }
  }
}

template <Code kCode>
void pack_bytes(const uint8_t* codes, int64_t row_bytes, std::byte* tile) {
  constexpr int64_t kSteps = Format{kCode, 0}.chunk_columns() / kStepColumns;
  for (int64_t row = 0; row < kTileRows; ++row) {
    for (int64_t step = 0; step < kSteps; ++step) {
      Words words = step_bytes(codes + row * row_bytes + step * kStepColumns);
      if constexpr (kCode == Code::Int8) words ^= 0x80808080;  // Signed, for the 8-bit MMA.
      std::memcpy(tile + ((row % 2 * kSteps + step) * kTileRowPairs + row / 2) * sizeof(words),
                  &words, sizeof(words));
    }
  }
}

auto code_packer(Code code) {
  switch (code) {
    case Code::Int4: return pack_codes<Code::Int4>;
    case Code::E2M1: return pack_codes<Code::E2M1>;
    case Code::Int8: return pack_bytes<Code::Int8>;
    case Code::E4M3: return pack_bytes<Code::E4M3>;
    case Code::F32: return pack_codes<Code::F32>;
    default: return pack_codes<Code::F16>;
  }
}

/// Returns whether all are exact. With the type a constant, the loop vectorizes.
template <ScaleType kType>
bool store_scales(std::span<const float> scales, std::byte* __restrict out) {
  int inexact = 0;
  for (size_t i = 0; i < scales.size(); ++i) {
    inexact |= store_scale(scales[i], kType, out + i * size_of(kType)) ? 0 : 1;
  }
  return inexact == 0;
}

bool store_scales(std::span<const float> scales, ScaleType type, std::vector<std::byte>& out) {
  out.resize(scales.size() * size_of(type));
  switch (type) {
    case ScaleType::F16: return store_scales<ScaleType::F16>(scales, out.data());
    case ScaleType::E5M3: return store_scales<ScaleType::E5M3>(scales, out.data());
    case ScaleType::E8M0: return store_scales<ScaleType::E8M0>(scales, out.data());
    default: return store_scales<ScaleType::F32>(scales, out.data());
  }
}

/// Deals a panel's scales or zero points, as [row][run], to their places in its shares.
template <int kBytes>
void deal_factors(const PackedShape& shape, const void* values, std::byte* first_factors) {
  const Format format = shape.format();
  const TileLayout layout = shape.tile;
  const int64_t chunks = shape.chunks;
  const int64_t chunk_bytes = int64_t{format.chunk_columns() >> layout.run_shift} * kBytes;
  for (int row = 0; row < kPanelRows; row += 2) {
    if (!layout.stores_factors_of(row % kTileRows)) continue;
    const std::byte* even = static_cast<const std::byte*>(values) + row * chunks * chunk_bytes;
    const std::byte* odd = even + chunks * chunk_bytes;
    std::byte* out = first_factors + row / kTileRows * layout.factor_bytes +
                     layout.factor_index(format, row % kTileRows, 0) * kBytes;
    for (int64_t at = 0; at < chunk_bytes; at += kBytes) {
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        std::byte* pair = out + chunk * kPanelTiles * layout.bytes + 2 * at;
        std::memcpy(pair, even + chunk * chunk_bytes + at, kBytes);
        std::memcpy(pair + kBytes, odd + chunk * chunk_bytes + at, kBytes);
      }
    }
  }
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

}  // namespace

Packer::Packer(ImageSource source) : source_(std::move(source)) {
  const Segment& segment = source_.segment;
  if (source_.order == RowOrder::Interleaved) halves_ = segment.parts();
  const int chunk = Format{segment.code(), 0}.chunk_columns();
  RunLimits limits{.shortest = chunk, .longest = chunk, .alignment = chunk};
  for (const Format format : kFormats) {
    if (format.code == segment.code() && segment.has_run_scales()) {
      limits.shortest = format.reload_columns;
    }
  }
  // Shorter runs would pad less after a cut, but lose the format that reads E8M0.
  if (segment.code() == Code::E2M1 && segment.scale_type() == DType::E8M0) {
    limits.shortest = std::max(limits.shortest, 32);
  }
  plan_ = segment.plan_columns(limits);
  choose_shape();
  if (!segment.has_values()) {
    if (segment.scale_type() == DType::F32) widen_scales();
  } else if (segment.has_run_scales()) {
    Scratch scratch;
    scan_panel(0, scratch);
  }
}

void Packer::widen_scales() {
  has_wide_scales_ = true;
  choose_shape();
}

bool Packer::fits(Format format) const {
  const Segment& segment = source_.segment;
  if (format.code != segment.code() || format.reload_columns > plan_.run_length) return false;
  if (!format.has_fixed_scales()) return !format.is_lean || !segment.has_zeros();
  const DType stored = format.narrow_scale_type() == ScaleType::E8M0 ? DType::E8M0 : DType::E4M3;
  return !has_wide_scales_ && segment.scale_type() == stored && segment.has_run_scales() &&
         format.reload_columns == plan_.run_length;
}

void Packer::choose_shape() {
  const Segment& segment = source_.segment;
  const auto* format = std::ranges::find_if(kFormats, [this](Format own) { return fits(own); });
  shape_ = {.format_index = static_cast<int>(format - kFormats.begin()),
            .tile = {.run_shift = std::countr_zero(static_cast<unsigned>(plan_.run_length))},
            .rows = static_cast<int>(segment.rows()),
            .columns = static_cast<int>(segment.columns()),
            .panels = static_cast<int>(ceil_div(segment.rows(), kPanelRows)),
            .chunks = static_cast<int>(plan_.packed_columns / format->chunk_columns()),
            .has_panel_scales = segment.rows_share_scales(kPanelRows),
            .declared = segment.input_format()};
  shape_.declared.scale = 1;
  shape_.declared.zero_point = 0;

  TileLayout& tile = shape_.tile;
  tile.scale_bytes = segment.has_run_scales() ? size_of(scale_type()) : 0;
  // Padding has scales of 1, so it cannot share a tile's.
  if (tile.scale_bytes != 0 && format->can_share_scales() && shape_.has_panel_scales &&
      shape_.rows % kTileRows == 0) {
    tile.pair_mask = kPieceBytes / (2 * tile.scale_bytes) - 1;
  }
  const int factors = (format->chunk_columns() >> tile.run_shift) * 2 * (tile.pair_mask + 1);
  tile.zeros_offset = factors * tile.scale_bytes;
  tile.factor_bytes = tile.zeros_offset + (segment.has_zeros() ? factors : 0);
  tile.bytes = format->code_bytes() + tile.factor_bytes;

  const auto append = [this](size_t bytes) {
    const size_t offset = bytes == 0 ? 0 : shape_.bytes;
    shape_.bytes += bytes;
    return offset;
  };
  append(shape_.panels * shape_.panel_bytes());
  shape_.row_terms_offset = append(shape_.panels * kPanelTermsBytes);
  shape_.source_columns_offset = append(std::span(plan_.source_columns).size_bytes());
  shape_.input_scales_offset = append(segment.input_scales().size_bytes());
  shape_.grid_offset = append(shape_.declared.is_quantized() ? sizeof(StoredGrid) : 0);
}

ScaleType Packer::scale_type() const {
  return has_wide_scales_ ? ScaleType::F32 : shape_.format().narrow_scale_type();
}

std::vector<std::byte> Packer::input_sections() const {
  std::vector<std::byte> bytes;
  const auto append = [&](auto values) {
    std::ranges::copy(std::as_bytes(values), std::back_inserter(bytes));
  };
  append(std::span(plan_.source_columns));
  append(source_.segment.input_scales());
  if (const InputFormat& declared = source_.segment.input_format(); declared.is_quantized()) {
    const StoredGrid grid{declared.scale, declared.zero_point};
    append(std::span(&grid, 1));
  }
  return bytes;
}

Outline Packer::outline() {
  Outline outline{.plan = plan_, .input_sections = input_sections()};
  Scratch scratch;
  for (int panel = 0; panel < shape_.panels; ++panel) {
    std::ranges::copy(scan_panel(panel, scratch), std::back_inserter(outline.row_exponents));
  }
  outline.shape = shape_;
  return outline;
}

/// Returns the exponents of its rows, and widens the scales if the panel needs that.
std::array<int8_t, kPanelRows> Packer::scan_panel(int panel, Scratch& scratch) {
  // Only fp32 codes are normalized themselves.
  read_panel(shape_.format().code == Code::F32 ? &Segment::read : &Segment::read_factors, panel,
             scratch);
  std::array<int8_t, kPanelRows> exponents{};
  for (int row = 0; row < kPanelRows; ++row) {
    exponents.at(row) = static_cast<int8_t>(normalize_row(scratch.band, row));
  }
  if (shape_.tile.scale_bytes != 0 &&
      !store_scales(scratch.band.scales, scale_type(), scratch.stored_scales)) {
    widen_scales();
  }
  return exponents;
}

void Packer::read_panel(decltype(&Segment::read) read, int64_t panel, Scratch& scratch) const {
  Band& band = scratch.band;
  Band& half = scratch.half;
  const int64_t first = panel * kPanelRows;
  if (halves_.empty()) return (source_.segment.*read)({first, first + kPanelRows}, plan_, band);
  for (const int64_t side : {0, 1}) {
    (halves_.at(side).*read)({first / 2, (first + kPanelRows) / 2}, plan_, half);
    spread_rows(half.codes, side, band.codes);
    spread_rows(half.scales, side, band.scales);
    spread_rows(half.zeros, side, band.zeros);
    spread_rows(half.row_scales, side, band.row_scales);
  }
}

/// Returns the exponent that it divided out.
int Packer::normalize_row(Band& band, int64_t row) const {
  const Format format = shape_.format();
  if (shape_.tile.scale_bytes != 0) {
    return normalize(std::span(band.scales).subspan(row * plan_.runs(), plan_.runs()),
                     format.top_exponent());
  }
  if (format.code != Code::F32) return 0;
  // Multiplied as fp16, and with no scales to normalize.
  return normalize({reinterpret_cast<float*>(band.codes.data()) + row * plan_.packed_columns,
                    static_cast<size_t>(plan_.packed_columns)},
                   format.top_exponent());
}

/// Normalizes the band's rows in place, and stores what undoes that.
void Packer::pack_row_terms(int64_t first_row, Band& band, std::byte* out) const {
  const int64_t rows = shape_.rows;
  std::array<RowTerms, kPanelRows / 2> terms{};
  for (int64_t row = 0; row < kPanelRows; ++row) {
    terms[row / 2].scale[row % 2] = band.row_scales[row] * power_of_two(normalize_row(band, row));
    const int64_t own = first_row + row;
    const int64_t source = halves_.empty() || own >= rows ? own : own / 2 + own % 2 * (rows / 2);
    if (source < std::ssize(source_.bias)) terms[row / 2].bias[row % 2] = source_.bias[source];
  }
  std::memcpy(out, terms.data(), sizeof(terms));
}

bool Packer::pack_factors(Scratch& scratch, std::byte* tiles) const {
  const TileLayout layout = shape_.tile;
  std::byte* factors = tiles + kPanelTiles * shape_.format().code_bytes();
  if (layout.has_zeros())
    deal_factors<1>(shape_, scratch.band.zeros.data(), factors + layout.zeros_offset);
  if (layout.scale_bytes == 0) return true;
  const bool is_exact = store_scales(scratch.band.scales, scale_type(), scratch.stored_scales);
  const auto deal = layout.scale_bytes == 1   ? deal_factors<1>
                    : layout.scale_bytes == 2 ? deal_factors<2>
                                              : deal_factors<4>;
  deal(shape_, scratch.stored_scales.data(), factors);
  return is_exact;
}

bool Packer::pack_panel(int panel, std::byte* tiles, std::byte* row_terms, Scratch& scratch) const {
  read_panel(&Segment::read, panel, scratch);
  Band& band = scratch.band;
  pack_row_terms(int64_t{panel} * kPanelRows, band, row_terms);
  const Format format = shape_.format();
  const TileLayout layout = shape_.tile;
  const int64_t chunks = shape_.chunks;
  const int64_t chunk_bytes = format.chunk_columns() * unpacked_bytes(format.code);
  const int64_t code_bytes = format.code_bytes();
  const auto pack_tile_codes = code_packer(format.code);
  for (int64_t tile = 0; tile < kPanelTiles; ++tile) {
    const int64_t row = tile * kTileRows;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      std::byte* share = tiles + chunk * kPanelTiles * layout.bytes;
      pack_tile_codes(&band.codes[(row * chunks + chunk) * chunk_bytes], chunks * chunk_bytes,
                      share + tile * code_bytes);
    }
  }
  return pack_factors(scratch, tiles);
}

}  // namespace sprat::cuda
