#pragma once

#include <cstdint>
#include <vector>

#include "cuda/layout.h"

namespace sprat::cuda {

enum class Family : uint8_t { Mma, Wgmma };

/// The part of the output that a block computes.
struct BlockTile {
  int warp_tiles;  ///< Tiles of 16 rows that each warp multiplies.
  int row_warps;   ///< Warps that take different rows.
  int tokens;

  constexpr int tiles() const { return warp_tiles * row_warps; }
  constexpr int rows() const { return tiles() * kTileRows; }
};

/// One compiled matrix kernel.
struct Kernel {
  Family family;
  Operand operand;
  BlockTile tile;
  const void* function;
  /// An mma.sync kernel serves either linear layers or groups; a wgmma kernel serves both.
  bool is_grouped = false;
};

/// Each is instantiated in a file of its own, which the build generates for every entry of
/// `kFormats`.
template <int kFormatIndex>
std::vector<Kernel> mma_kernels();
template <int kFormatIndex>
std::vector<Kernel> wgmma_kernels();

}  // namespace sprat::cuda
