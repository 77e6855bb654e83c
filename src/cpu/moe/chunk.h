#pragma once

// A call of a mixture of experts goes in chunks of tokens. Each has its routes sorted by expert,
// and then takes two stages: up to the experts' width, and down again.

#include "cpu/method.h"
#include "cpu/moe/expert_weights.h"
#include "cpu/moe/routes.h"
#include "cpu/moe/workspace.h"

namespace sprat::cpu {

/// How a call multiplies. It follows the average expert and not the routing, so no token's result
/// depends on where the others go.
struct Methods {
  const KernelSet& kernels;
  Activations activations;  ///< Of the layer.
  int64_t expert_tokens;
  DType dtype;

  Method of(const PackedWeight& weight) const {
    return choose_method(kernels, weight, choose_activations(weight, activations, expert_tokens),
                         expert_tokens, dtype);
  }
};

/// What both stages know of a chunk. It has at least one route.
struct TokenChunk {
  const ExpertWeights& weights;
  const MoeOptions& options;
  const Methods& methods;
  Range tokens;
  SortedRoutes sorted;
  const Workspace& workspace;
  Executor& executor;
};

/// Multiplies by gate and up, activates, and writes each block's records for the down projection.
void project_up(const TokenChunk& chunk, const ConstMatrixView& x);

/// Multiplies those records, and sums each token's routes in their sorted order.
void project_down(const TokenChunk& chunk, const MatrixView& y);

}  // namespace sprat::cpu
