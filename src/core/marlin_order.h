#pragma once

// The orders in which Marlin's kernels want codes and scales, for whoever reads or writes them.
// Codes are int32 [columns / 16, rows * bits / 2]. Each line is a bit stream of tiles, one for
// every 64 rows of the weight.

#include <cstdint>

namespace sprat::marlin {

inline constexpr int kTileRows = 64;
inline constexpr int kTileColumns = 16;
inline constexpr int kTileFields = kTileRows * kTileColumns;

/// Which value a field of 4 or 8 bits holds. Within a word the even values come first, so that one
/// mask brings two neighbours into the halves of a register.
constexpr int64_t interleaved_source(int64_t field, int bits) {
  const int half = 16 / bits;
  const int64_t in_word = field % (2 * half);
  return field - in_word + 2 * (in_word % half) + in_word / half;
}

/// Which code a field of a tile holds, as `row * kTileColumns + column`. Each of a warp's 32 lanes
/// has 32 adjacent fields: four codes from each of eight mma fragments.
constexpr int code_source(int field, int bits) {
  const auto index = static_cast<int>(interleaved_source(field, bits));
  const int lane = index / 32;
  const int fragment = index % 32 / 4;
  const int element = index % 4;
  const int row = 8 * fragment + lane / 4;
  const int column = 2 * (lane % 4) + element % 2 + 8 * (element / 2);
  return row * kTileColumns + column;
}

/// Which row's scale or zero point lies at a position of one group's line.
constexpr int64_t group_scale_source(int64_t position) {
  return position - position % 64 + 8 * (position % 8) + position % 64 / 8;
}

/// The same for the scales of a weight with one group, and for a bias.
constexpr int64_t row_scale_source(int64_t position) {
  return position - position % 32 + 8 * (position % 8 / 2) + 2 * (position % 32 / 8) + position % 2;
}

}  // namespace sprat::marlin
