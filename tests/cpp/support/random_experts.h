#pragma once

// Random experts and routings, for the tests of any device.

#include <cstring>
#include <numeric>
#include <optional>
#include <vector>

#include "sprat/moe.h"
#include "support/weights.h"

namespace sprat::test {

inline constexpr Activation kEveryActivation[] = {
    {Activation::Kind::Silu},
    {Activation::Kind::Silu, 10},
    {Activation::Kind::Gelu},
    {Activation::Kind::GeluTanh},
    {Activation::Kind::GptOss, 7},
    {Activation::Kind::GptOss, 3, 1.2F},
    {Activation::Kind::Relu2},
    {Activation::Kind::Situ},
    {.kind = Activation::Kind::Situ, .beta = 2, .linear_beta = 0}};

inline Activation any_activation(Dice& dice) {
  return kEveryActivation[dice.roll(0, std::ssize(kEveryActivation) - 1)];
}

struct ExpertOptions {
  bool gated = true;
  bool biases = false;
  bool input_scales = false;
  /// Static and global scales of the input differ between experts, and between gate and up.
  bool unequal_static_scales = false;
  std::optional<Scheme> up_scheme{};  ///< Where it is not the gate's.
  std::optional<Scheme> down_scheme{};
  std::span<const int64_t> zeroed_columns{};  ///< Of gate and up.
};

/// Every weight has scales of its own. Static input scales suit inputs of about 1.
inline Expert random_expert(Dice& dice, const Scheme& scheme, int64_t hidden, int64_t intermediate,
                            const ExpertOptions& options = {}) {
  const auto draw = [&](Scheme drawn, bool is_down) {
    InputFormat& input = drawn.input;
    if (input.scaling == InputFormat::Scaling::Static ||
        input.scale_type == InputFormat::ScaleType::E4M3) {
      if (options.unequal_static_scales) input.scale *= dice.uniform(0.7F, 2);
      if (is_down) input.scale *= 1 + static_cast<float>(hidden) / 32;  // Its input grows so.
    }
    if (is_down) return random_weight(dice, drawn, hidden, intermediate, {options.input_scales});
    return random_weight(dice, drawn, intermediate, hidden,
                         {options.input_scales, options.zeroed_columns});
  };
  Expert expert{std::nullopt, draw(options.up_scheme.value_or(scheme), false),
                draw(options.down_scheme.value_or(scheme), true)};
  if (options.gated) expert.gate = draw(scheme, false);
  if (options.biases) {
    expert.gate_bias = random_floats(dice, options.gated ? intermediate : 0);
    expert.up_bias = random_floats(dice, intermediate);
    expert.down_bias = random_floats(dice, hidden);
  }
  return expert;
}

inline std::vector<Expert> random_experts(Dice& dice, const Scheme& scheme, int64_t count,
                                          int64_t hidden, int64_t intermediate,
                                          const ExpertOptions& options = {}) {
  std::vector<Expert> experts;
  experts.reserve(count);
  while (std::ssize(experts) < count) {
    experts.push_back(random_expert(dice, scheme, hidden, intermediate, options));
  }
  return experts;
}

struct RouteOptions {
  DType id_type = DType::I32;
  DType weight_type = DType::F32;
  int64_t gap = 0;  ///< Elements between the rows of both matrices.
};

/// A routing in host memory.
struct Routes {
  Routes(int64_t top_k, std::span<const int64_t> chosen, std::span<const float> factors,
         const RouteOptions& options = {})
      : ids(options.id_type, std::ssize(chosen) / top_k, top_k, options.gap),
        weights(options.weight_type, top_k, factors, options.gap) {
    for (int64_t i = 0; i < std::ssize(chosen); ++i) set_id(i / top_k, i % top_k, chosen[i]);
  }

  int64_t top_k() const { return ids.columns; }

  int64_t id(int64_t token, int64_t slot) const {
    const uint8_t* stored = &ids.bytes[ids.offset(token, slot)];
    return ids.dtype == DType::I64 ? load_unaligned<int64_t>(stored)
                                   : load_unaligned<int32_t>(stored);
  }
  void set_id(int64_t token, int64_t slot, int64_t id) {
    std::memcpy(&ids.bytes[ids.offset(token, slot)], &id, size_of(ids.dtype));
  }

  Routes of(Range tokens) const {
    Routes part = *this;
    part.ids = ids.some_rows(tokens);
    part.weights = weights.some_rows(tokens);
    return part;
  }

  Routing view() const { return {ids.view(), weights.view()}; }

  Matrix ids;
  Matrix weights;
};

/// Each token takes different experts for as long as there are any, with weights of 0.2 to 1.
inline Routes random_routes(Dice& dice, int64_t tokens, int64_t top_k, int64_t experts,
                            const RouteOptions& options = {}) {
  std::vector<int64_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  std::vector<int64_t> ids;
  std::vector<float> weights;
  for (int64_t route = 0; route < tokens * top_k; ++route) {
    const int64_t place = route % top_k % experts;
    std::swap(order[place], order[dice.roll(place, experts - 1)]);
    ids.push_back(order[place]);
    weights.push_back(dice.uniform(0.2F, 1));
  }
  return {top_k, ids, weights, options};
}

}  // namespace sprat::test
