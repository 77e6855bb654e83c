#pragma once

#include <optional>
#include <string>
#include <variant>

#include "cuda/kernel_set.h"
#include "cuda/pack.h"

namespace sprat::cuda {

/// The free choices in running a product.
struct Tiling {
  int kernel = 0;  ///< In `KernelSet::matrix_kernels`.
  int splits = 1;  ///< Of K: teams in a block for mma.sync, blocks in a cluster for wgmma.
};

/// A tiling, worked out for one weight and token count.
struct Plan {
  const MatrixKernel* kernel = nullptr;
  int splits = 1;
  LoadedKernel::Shape shape;
  std::variant<MmaSchedule, WgmmaSchedule> schedule;

  /// Nothing, if the tiling does not fit the GPU or would leave part of a block without work.
  static std::optional<Plan> make(const KernelSet& kernels, const PackedShape& weight, int tokens,
                                  Tiling tiling);

  void launch(const Product& product, Stream stream) const;
};

/// Such as "wgmma bf16 8x16x64/4": warps by their rows by tokens, over the splits of K.
std::string to_string(const Plan& plan);

}  // namespace sprat::cuda
