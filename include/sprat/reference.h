#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sprat/activations.h"
#include "sprat/moe.h"
#include "sprat/router.h"
#include "sprat/tensor.h"
#include "sprat/weight.h"

/// Slow and obviously right: the oracle that kernels are checked against.
namespace sprat::reference {

/// x W^T + bias in fp64, row-major [tokens, rows]. `x` is in host memory. With `Declared`, the
/// input is first rounded as the weight declares; `Wide` leaves it as it is.
std::vector<double> linear(const Weight& weight, const ConstMatrixView& x,
                           Activations activations = Activations::Wide,
                           std::span<const float> bias = {});

/// What an expert passes to its down projection.
double activate(const Activation& activation, double gate, double up);

/// `Moe::forward` in fp64, row-major [tokens, hidden], from host memory; `options.device` is
/// ignored. Each projection is `linear` of an fp32 input, with `options.activations`. With
/// `weight_on_input`, the first input is the fp32 product of the routing weight and `x`.
std::vector<double> moe(std::span<const Expert> experts, const ConstMatrixView& x,
                        const Routing& routing,
                        const MoeOptions& options = {.activations = Activations::Wide});

/// Both are row-major [tokens, top_k].
struct Routes {
  std::vector<int32_t> ids;
  std::vector<double> weights;
};

/// `sprat::route` in fp64, from host memory.
Routes route(const ConstMatrixView& logits, int64_t top_k, const RouterOptions& options = {});

}  // namespace sprat::reference
