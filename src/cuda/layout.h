#pragma once

// The one packed layout of every GPU kernel.
//
// A tile is 16 rows by one chunk of columns (128, or 64 for plain weights), and four tiles make a
// panel of 64 rows. Memory runs [panel][chunk], so a warpgroup's share of a chunk is one bulk copy,
// and an expert is a run of whole panels. That share holds the four tiles' codes, then their
// factors: the scales and zero points.
//
// Codes are in the order of the A fragment that mma.sync m16k16 and wgmma m64k16 share. In each
// step of 16 columns, lane 4 * pair + t holds columns 2t, 2t+1, 2t+8 and 2t+9 of rows 2 * pair and
// 2 * pair + 1. The hardware calls those rows `pair` and `pair + 8`; making them neighbours lets a
// lane store both at once.
//
//   8-bit codes   a word for each row, with the bytes (2t, 2t+8, 2t+1, 2t+9), so that masking
//                 alternate bytes leaves the two columns of one fragment register
//   4-bit codes   one word: the same bytes, with the first row in the low nibbles. E2M1 then has
//                 its bits moved by `spread_e2m1`
//   plain codes   the four fragment registers, in order
//
// A lane's words are cut into 16-byte pieces, stored [piece][lane]. The words of 8-bit codes lie
// [row of the pair][step][lane] instead, which is how ldmatrix and wgmma take a matrix from shared
// memory. Two such steps are an operand of an 8-bit MMA, if its inputs take the same order in each
// 16 columns.

#include <array>
#include <cstdint>

#include "sprat/scheme.h"

namespace sprat::cuda {

inline constexpr int kWarpLanes = 32;
inline constexpr int kTileRows = 16;
inline constexpr int kTileRowPairs = kTileRows / 2;
inline constexpr int kPanelTiles = 4;
inline constexpr int kPanelRows = kPanelTiles * kTileRows;
inline constexpr int kStepColumns = 16;
inline constexpr int kPieceBytes = 16;
inline constexpr int kPieceWords = 4;

/// The type in which tensor cores take both inputs and decoded weights.
enum class Operand : uint8_t { BF16, F16, Int8, E4M3 };

constexpr int size_of(Operand operand) { return operand <= Operand::F16 ? 2 : 1; }

/// How a run's scale is stored. E5M3 is the eight bits of an fp16 that follow its sign: it holds
/// any E4M3 scale as a normal number, so one multiplication and addition turn it into a bf16.
enum class ScaleType : uint8_t { F32, F16, E5M3, E8M0 };

constexpr int size_of(ScaleType type) {
  if (type == ScaleType::F32) return 4;
  return type == ScaleType::F16 ? 2 : 1;
}

/// What a kernel is compiled for.
struct Format {
  Code code;
  /// Columns between reloads of the scale. It serves every run length that is a multiple of this.
  int reload_columns;
  /// Takes only the usual weights of its code, and decodes them in fewer instructions: integers
  /// without zero points, or E2M1 with a narrow scale for each reload.
  bool is_lean = false;

  constexpr int chunk_columns() const { return is_plain(code) ? 64 : 128; }
  constexpr int code_bytes() const { return kTileRows * chunk_columns() * bits_of(code) / 8; }
  constexpr bool has_fixed_scales() const { return is_lean && code == Code::E2M1; }

  /// Of the schemes whose rows share scales, only block FP8 is common enough for the extra mask.
  constexpr bool can_share_scales() const {
    return code == Code::E4M3 && reload_columns == chunk_columns();
  }

  /// Scales are stored in this type where that is exact, and otherwise in fp32.
  constexpr ScaleType narrow_scale_type() const {
    if (is_integer(code) || reload_columns > 32) return ScaleType::F16;
    if (reload_columns == 32) return ScaleType::E8M0;
    return is_lean ? ScaleType::E5M3 : ScaleType::F16;
  }

  /// A row's scales are divided by a power of two, which brings the largest below twice 2^this. It
  /// is as high as fp16 weights and factors allow, to leave room for the row's smaller scales.
  constexpr int top_exponent() const {
    if (is_integer(code)) return 7;
    if (code == Code::E4M3) return 6;
    return code == Code::F32 ? 14 : 0;
  }

  constexpr bool decodes_to(Operand operand) const {
    switch (operand) {
      case Operand::BF16: return !is_plain(code) || code == Code::BF16;
      case Operand::F16: return code != Code::BF16;
      case Operand::Int8: return code == Code::Int8 && reload_columns == chunk_columns();
      default:
        return (code == Code::E4M3 || (code == Code::Int4 && is_lean)) &&
               reload_columns == chunk_columns();
    }
  }
};

/// For each code type, from the fastest format to the most general.
inline constexpr std::array<Format, 15> kFormats = {{
    {Code::Int4, 128, true},
    {Code::Int4, 128},
    {Code::Int4, 32, true},
    {Code::Int4, 32},
    {Code::Int4, 16},
    {Code::Int8, 128},
    {Code::Int8, 16},
    {Code::E4M3, 128},
    {Code::E4M3, 32},
    {Code::E2M1, 32, true},
    {Code::E2M1, 16, true},
    {Code::E2M1, 16},
    {Code::BF16, 64},
    {Code::F16, 64},
    {Code::F32, 64},
}};

/// The part of a tile's layout that is known only at run time. Its factors are scales and then zero
/// points, both [pair][run][row of the pair]. `RowTerms` has the power of two that was divided out
/// of a row's scales.
struct TileLayout {
  int run_shift = 0;    ///< log2 of the run length.
  int scale_bytes = 0;  ///< Of one scale: 0 if rows have no runs, 4 for fp32, or the narrow type's.
  int zeros_offset = 0;  ///< Among the factors.
  int factor_bytes = 0;
  int bytes = 0;  ///< Codes and factors.
  /// Pair p has the factors of pair `p & pair_mask`. Where a tile's pairs all have the same scale,
  /// it keeps only as many as fill a piece.
  int pair_mask = kTileRowPairs - 1;

  constexpr bool has_zeros() const { return zeros_offset != factor_bytes; }
  constexpr bool stores_factors_of(int row) const { return row / 2 <= pair_mask; }
  /// Among the scales or the zero points, for a column of the chunk.
  constexpr int factor_index(Format format, int row, int column) const {
    return (((row / 2 & pair_mask) * format.chunk_columns() + column) >> run_shift) * 2 + row % 2;
  }
  friend bool operator==(const TileLayout&, const TileLayout&) = default;
};

/// What turns the sums of two neighbouring rows into outputs.
struct alignas(16) RowTerms {
  float scale[2];
  float bias[2];
};

/// The part of a declared input format that differs from one expert to the next.
struct StoredGrid {
  float scale;
  int32_t zero_point;
};

}  // namespace sprat::cuda
