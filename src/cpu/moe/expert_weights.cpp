#include "cpu/moe/expert_weights.h"

#include <algorithm>

#include "cpu/method.h"

namespace sprat::cpu {

std::vector<UnpackedWeight> unpacked_weights(std::span<const Expert> experts) {
  std::vector<UnpackedWeight> weights;
  const auto add = [&](const Weight& weight, std::span<const float> bias) {
    weights.push_back({std::move(Segment::split({&weight, 1}).front()), bias});
  };
  for (const Expert& expert : experts) {
    add(expert.up, expert.up_bias);
    if (expert.gate) add(*expert.gate, expert.gate_bias);
    add(expert.down, expert.down_bias);
  }
  return weights;
}

ExpertWeights::ExpertWeights(std::vector<PackedWeight> weights, bool is_gated)
    : projections_(is_gated ? 3 : 2),
      weights_(std::move(weights)),
      common_(find_common()),
      declared_(find_sharing(true)),
      undeclared_(find_sharing(false)) {
  for (const PackedWeight& weight : weights_) {
    takes_int8_ |= cpu::choose_activations(weight, Activations::Int8, 1) == Activations::Int8;
    if (weight.input_format.is_quantized()) {
      least_declared_tokens_ = std::max(least_declared_tokens_, least_declared_tokens(weight));
    }
  }
}

Activations ExpertWeights::choose_activations(Activations requested, int64_t tokens) const {
  using enum Activations;
  if (requested == Int8 && takes_int8_) return Int8;
  if (requested == Wide || least_declared_tokens_ == 0) return Wide;
  return requested == Declared || tokens >= least_declared_tokens_ ? Declared : Wide;
}

/// A majority vote in one pass: each expert that differs cancels one that agrees.
int64_t ExpertWeights::find_common() const {
  int64_t leader = 0;
  int64_t lead = 0;
  for (int64_t expert = 0; expert < count(); ++expert) {
    if (lead == 0) leader = expert;
    lead += want_same_input(at(leader, Projection::Up), at(expert, Projection::Up), false) ? 1 : -1;
  }
  return leader;
}

ExpertWeights::Sharing ExpertWeights::find_sharing(bool declared) const {
  Sharing sharing{std::vector(weights_.size(), InputSource::Route)};
  for (int64_t expert = 0; expert < count(); ++expert) {
    const auto share = [&](Projection projection, const PackedWeight& other, InputSource source) {
      if (!want_same_input(at(expert, projection), other, declared)) return;
      sharing.sources[index_of(expert, projection)] = source;
    };
    share(Projection::Up, common(), InputSource::Token);
    if (upward().size() == 1) continue;
    share(Projection::Gate, common(), InputSource::Token);
    share(Projection::Gate, at(expert, Projection::Up), InputSource::Up);
  }
  // Preparing every token for a few experts would cost more than preparing their routes.
  sharing.shares_tokens = 2 * std::ranges::count(sharing.sources, InputSource::Token) > count();
  if (!sharing.shares_tokens) {
    std::ranges::replace(sharing.sources, InputSource::Token, InputSource::Route);
  }
  return sharing;
}

}  // namespace sprat::cpu
