#pragma once

#include <optional>
#include <span>

#include "sprat/executor.h"
#include "sprat/tensor.h"
#include "sprat/weight.h"

/// The layouts that Marlin, CUTLASS and TensorRT-LLM kernels take. sprat's own kernels use none of
/// them. Leading axes, written "...", are experts, each done on its own. Results own their memory.
namespace sprat::layouts {

/// What a Marlin kernel needs of a weight [N, K] that has G groups.
struct MarlinWeight {
  Tensor codes;                 ///< int32 [K / 16, N * bits / 2].
  Tensor scales;                ///< [G, N].
  std::optional<Tensor> zeros;  ///< int32 [G, N * bits / 32]; absent if symmetric.
  /// With act-order, int32 [K]: the input that each column of `codes` multiplies, and its group.
  std::optional<Tensor> input_order;
  std::optional<Tensor> input_groups;
};

/// Lays out an int4, int8 or E4M3 weight for a kernel that computes in `dtype`, fp16 or bf16. N
/// must be a multiple of 64, and K of 16 and of the group size. E4M3's exponent bias is folded into
/// the scales.
MarlinWeight to_marlin(const Weight& weight, DType dtype, Executor& executor = openmp_executor());

/// The same with a leading axis, for experts of one shape, code type and group size.
MarlinWeight to_marlin(std::span<const Weight> experts, DType dtype,
                       Executor& executor = openmp_executor());

/// Unsigned codes of 4 or 8 bits, uint8 or E4M3 [..., N, K], as int32 [..., K / 16, N * bits / 2].
Tensor marlin_repack(const Tensor& codes, int bits, Executor& executor = openmp_executor());

/// Permutes scales [..., G, N], in the order that Marlin has for that G.
Tensor marlin_permute_scales(const Tensor& scales);

/// Permutes a bias [..., N].
Tensor marlin_permute_bias(const Tensor& bias);

/// Zero points, uint8 [..., G, N], as int32 [..., G, N * bits / 32].
Tensor marlin_zero_points(const Tensor& zeros, int bits);

/// Multiplies the scales of E4M3 codes by 2^8 for fp16 or 2^120 for bf16, and rounds them to that
/// type: Marlin shifts such codes into place and leaves their exponent bias to the scale.
Tensor marlin_fold_exponent_bias(const Tensor& scales, DType dtype);

/// Block scales [..., M, C] in 128-by-4 tiles, padded with zeros to whole tiles.
Tensor swizzle_block_scales(const Tensor& scales);

/// Interleaves the two halves of the rows of [..., M, C]. TensorRT-LLM wants up, then gate.
Tensor reorder_gated_rows(const Tensor& matrix);

/// Shuffles the rows of [..., M, C] for a TensorRT-LLM kernel with that epilogue tile: in blocks of
/// 32 if it is a multiple of 128, and otherwise of 16.
Tensor shuffle_rows(const Tensor& matrix, int64_t epilogue_tile = 128);

/// The block scales of shuffled rows: `shuffle_rows`, then the swizzle. M is a multiple of 128.
Tensor shuffle_block_scales(const Tensor& scales, int64_t epilogue_tile = 128);

/// The fp32 factors that a kernel with NVFP4 weights and inputs takes.
struct Nvfp4Factors {
  Tensor alphas;                ///< Multiply the sums; shaped like the weight scales.
  Tensor inverse_input_scales;  ///< Multiply the inputs; one for each expert, or a scalar.
};

/// Both tensors hold global scales that multiply, as ModelOpt stores them, and have one shape: [],
/// [experts] or [experts, fused parts]. Fused parts read one input, so they take their largest
/// input scale. With `share_input_scale`, so do all experts.
Nvfp4Factors nvfp4_factors(const Tensor& weight_scales, const Tensor& input_scales,
                           bool share_input_scale = false);

}  // namespace sprat::layouts
