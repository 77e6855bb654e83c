#pragma once

#include <optional>
#include <string>
#include <variant>

#include "cuda/kernel_set.h"
#include "cuda/pack.h"
#include "cuda/wgmma_schedule.h"

namespace sprat::cuda {

/// What a launch has to multiply.
struct Demand {
  int tokens = 0;  ///< With groups, the most in one.
  Operand operand = Operand::BF16;
  int groups = 0;       ///< Expected; 0 in a linear layer.
  int most_groups = 0;  ///< Entries in their list.
  int experts = 0;      ///< That the groups are expected to cover.
  int mean_tokens = 0;  ///< Of the groups, each rounded up to a multiple of `granule`.
  int granule = 0;
  int summed_routes = 0;  ///< If a block is to sum a token's routes, their number.

  Duty duty() const {
    if (groups == 0) return Duty::Linear;
    return summed_routes == 0 ? Duty::Groups : Duty::Tokens;
  }

  /// Whether many experts are expected to have several groups.
  bool repeats_experts() const { return 4 * groups > 5 * experts; }
  /// Whether the groups are bound by their products, and each slot is read for many blocks of rows.
  bool rereads_slots(const PackedShape& weight) const {
    return repeats_experts() && weight.rows >= 8192;
  }

  friend bool operator==(const Demand&, const Demand&) = default;
  size_t hash() const {
    return (((groups * size_t{257} + summed_routes) * 257 + most_groups) * 257 + tokens) * 4 +
           static_cast<size_t>(operand);
  }
};

/// The free choices in running a product.
struct Tiling {
  int kernel = 0;  ///< In `KernelSet::matrix_kernels`.
  int splits = 1;  ///< Of K: teams in a block for mma.sync, blocks in a cluster for wgmma.
  // For wgmma in a linear layer, as in `WgmmaSchedule`.
  int task_tokens = 0;
  int teams = 1;
};

/// A tiling, worked out for one weight and demand.
struct Plan {
  const MatrixKernel* kernel = nullptr;
  Tiling tiling;
  LoadedKernel::Shape shape{};
  std::variant<MmaSchedule, WgmmaSchedule> schedule{};
  bool pairs_blocks = false;  ///< If the inputs and outputs of a launch allow it.

  /// Nothing, if the tiling does not fit the GPU or would leave part of a block without work.
  static std::optional<Plan> make(const Gpu& gpu, const KernelSet& kernels,
                                  const PackedShape& weight, const Demand& demand, Tiling tiling);

  /// What a block computes at a time, at most.
  BlockTile tile() const;

  void launch(const Product& product, Stream stream) const;
};

/// Such as "wgmma bf16 8x16x64/4": warps by their rows by tokens, over the splits of K.
std::string to_string(const Plan& plan);

}  // namespace sprat::cuda
