#pragma once

#include <cstdint>
#include <string_view>

#include "sprat/context.h"
#include "sprat/tensor.h"

namespace sprat {

enum class Scoring : uint8_t { Softmax, Sigmoid, SqrtSoftplus };

/// "softmax", "sigmoid" or "sqrtsoftplus". Throws for any other.
Scoring parse_scoring(std::string_view name);

struct RouterOptions {
  Scoring scoring = Scoring::Softmax;
  /// Null, or one value per expert on the logits' device. It is added to the scores to choose the
  /// experts, and is no part of their weights.
  const float* correction_bias = nullptr;
  /// The experts are cut into `groups` consecutive groups, and chosen only from the best
  /// `top_groups`. A group scores the sum of its best `group_score_terms` experts: 1 or 2.
  int groups = 1;
  int top_groups = 1;
  int group_score_terms = 2;
  bool renormalize = true;  ///< Divide a token's weights by their sum.
  float scale = 1;          ///< Multiplies the weights last.
};

/// Chooses each token's best experts, in fp32, best first; the lower id wins a tie. `logits` is
/// [tokens, experts] of fp32, fp16 or bf16. `ids` (int32) and `weights` (fp32) are [tokens, top_k]
/// on the same device. It needs no workspace, and keeps the contract of a forward. A token's ids
/// are always distinct and in range: a NaN counts as best, so that it shows in the weights.
void route(const ConstMatrixView& logits, const RouterOptions& options, const MatrixView& ids,
           const MatrixView& weights, const RunContext& context = {});

}  // namespace sprat
