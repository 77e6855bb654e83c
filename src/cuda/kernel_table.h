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
  int tokens;      ///< At most.
  /// The tokens are the MMA's rows, and the weights its columns. A lane then has the sums of only
  /// two tokens, which makes it cheap to scale both tokens and blocks of rows in each chunk.
  bool is_transposed = false;

  constexpr int tiles() const { return warp_tiles * row_warps; }
  constexpr int rows() const { return tiles() * kTileRows; }
};

enum class Duty : uint8_t {
  Linear,
  Groups,
  /// A block takes all of one token's routes, and stores their weighted sum.
  Tokens,
};

/// One compiled matrix kernel.
struct Kernel {
  Family family;
  Operand operand;
  BlockTile tile;
  const void* function;
  /// Of an mma.sync kernel; a wgmma kernel serves the first two.
  Duty duty = Duty::Linear;
};

/// Each is instantiated in a file of its own, which the build generates for every entry of
/// `kFormats`.
template <int kFormatIndex>
std::vector<Kernel> mma_kernels();
template <int kFormatIndex>
std::vector<Kernel> wgmma_kernels();

}  // namespace sprat::cuda
