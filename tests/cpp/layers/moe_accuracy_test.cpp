#include <gtest/gtest.h>

#include "core/text.h"
#include "support/any_moe.h"

namespace sprat::test {
namespace {

using MoeAccuracy = OnEachPath;
SPRAT_ON_PATHS(MoeAccuracy, all_paths());

TEST_P(MoeAccuracy, AnyLayerAndRoutingMatchesTheReference) {
  constexpr int64_t kLeastTokens = 24;  // Fewer make the error a noisy figure.
  for (int seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const auto [options, experts] = AnyMoe(dice);
    const Moe layer = moe_of(experts, options);
    const auto tokens = dice.pick<int64_t>({1, dice.roll(2, 8), dice.roll(9, 70)});
    const int64_t top_k = dice.pick({1, 2, 3, 6});
    const int64_t calls = ceil_div(kLeastTokens, tokens);
    const DType dtype = any_activation_type(dice);
    const Matrix x = random_input(dice, dtype, calls * tokens, layer.hidden_features(),
                                  {.gap = dice.pick({0, 5})});
    // Sometimes one id is past the end.
    const Routes routes = random_routes(
        dice, x.rows, top_k, layer.experts() + dice.roll(0, 1),
        {dice.pick({DType::I32, DType::I64}), any_activation_type(dice), dice.pick({0, 3})});
    std::vector<float> y;
    for (int64_t first = 0; first < x.rows; first += tokens) {
      const Range part{first, first + tokens};
      const std::vector<float> some = run(layer, x.some_rows(part), routes.of(part)).values();
      y.insert(y.end(), some.begin(), some.end());
    }
    const Activations launched = layer.launch(tokens, top_k, dtype).activations;
    ASSERT_NE(launched, Activations::Auto);
    MoeOptions exact = options;
    exact.activations = launched == Activations::Declared ? launched : Activations::Wide;
    const Scheme& scheme = experts[0].up.scheme();
    EXPECT_LT(relative_error(y, reference::moe(experts, x.view(), routes.view(), exact)),
              loosest_tolerance(experts, launched))
        << text("seed {}: {} experts [{}, {}], up {} with inputs {}, {}, {} x {} of {}, {}", seed,
                layer.experts(), layer.intermediate_features(), layer.hidden_features(),
                to_string(scheme), to_string(scheme.input), to_string(options.activation.kind),
                tokens, top_k, to_string(dtype), to_string(launched));
  }
}

TEST_P(MoeAccuracy, PublishedSchemesKeepTheirBoundsWithOutliers) {
  Dice dice(1);
  const std::vector<int64_t> outliers = spread_columns(dice, 256, 100);
  for (const Scheme& scheme : schemes::kAll) {
    for (const bool zeroed : {false, true}) {
      const auto experts = random_experts(
          dice, scheme, 4, 256, 128,
          {.unequal_static_scales = true,
           .zeroed_columns = std::span(outliers).first(zeroed ? outliers.size() : 0)});
      const Matrix x = random_input(dice, DType::BF16, 64, 256, {.outlier_columns = outliers});
      const Routes routes = random_routes(dice, 64, 2, 4);
      for (const Activations mode : {Activations::Wide, Activations::Declared}) {
        EXPECT_LT(error_of(experts, x, routes, {.activations = mode}), moe_tolerance(scheme, mode))
            << text("{}, {}, zeroed {}", to_string(scheme), to_string(mode), zeroed);
      }
    }
  }
}

TEST_P(MoeAccuracy, EveryTokenCountMatchesTheReference) {
  Dice dice(2);
  for (const Scheme& scheme : {schemes::kInt4, schemes::kFp8Block, schemes::kBf16}) {
    const auto experts = random_experts(dice, scheme, 8, 256, 136);
    const Moe layer = moe_of(experts);
    for (const int64_t tokens : {1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 65, 129, 530}) {
      const Matrix x = random_input(dice, DType::F16, tokens, 256);
      const Routes routes = random_routes(dice, tokens, 2, 8);
      EXPECT_LT(error_of(layer, experts, x, routes),
                moe_tolerance(scheme, layer.launch(tokens, 2, x.dtype).activations))
          << text("{}, {} tokens", to_string(scheme), tokens);
    }
  }
}

/// A whole layer's bound would hide a skipped rounding, or another expert's scale. Here only one
/// projection rounds, on a grid so coarse that either would show.
TEST_P(MoeAccuracy, EachProjectionRoundsWithItsOwnStaticScale) {
  Dice dice(3);
  for (const Scheme& scheme : {schemes::kW8a8, schemes::kW4afp8}) {
    for (int rounding = 0; rounding < 3; ++rounding) {
      std::vector<Expert> experts;
      for (const float step : {0.3F, 0.47F, 0.8F}) {
        std::array<Scheme, 3> of{scheme, scheme, scheme};
        for (Scheme& each : of) each.input = {};
        // Down's inputs are larger, and E4M3's smallest step is 2^-9 of its scale.
        const float scale = step * (rounding == 2 ? 12.0F : 1.0F) *
                            (scheme.input.type == InputFormat::Type::E4M3 ? 512.0F : 1.0F);
        of.at(rounding).input = {
            .type = scheme.input.type, .scaling = InputFormat::Scaling::Static, .scale = scale};
        experts.push_back({random_weight(dice, of[0], 128, 256),
                           random_weight(dice, of[1], 128, 256),
                           random_weight(dice, of[2], 256, 128)});
      }
      for (const bool on_input : {false, true}) {
        SCOPED_TRACE(text("{}, projection {}, {}", to_string(scheme), rounding, on_input));
        const Matrix x = random_input(dice, DType::F32, on_input ? 40 : 12, 256);
        const Routes routes = random_routes(dice, x.rows, 2, 3);
        const Moe layer =
            moe_of(experts, {.activations = Activations::Declared, .weight_on_input = on_input});
        const std::vector<double> rounded = expected_of(layer, experts, x, routes);
        const std::vector<double> unrounded =
            reference::moe(experts, x.view(), routes.view(),
                           {.activations = Activations::Wide, .weight_on_input = on_input});
        const double gap = relative_error(unrounded, rounded);
        ASSERT_GT(gap, 0.05) << "the grid is too fine to tell";
        EXPECT_LT(relative_error(run(layer, x, routes).values(), rounded), gap / 3);
      }
    }
  }
}

/// An expert whose output i is the activation of inputs i and `width` + i.
Expert transparent_expert(int64_t width, bool gated) {
  const Weight ones = Weight::plain(
      tensor_of(DType::BF16, {2 * width, 2 * width}, identity(DType::F32, 2 * width).values()));
  const Range all{0, 2 * width};
  Expert expert{std::nullopt, ones.slice({width, 2 * width}, all), ones.slice(all, {0, width})};
  if (gated) expert.gate = ones.slice({0, width}, all);
  return expert;
}

TEST_P(MoeAccuracy, EachActivationIsRightElementByElement) {
  // A token has one pair, so that no large value sets a scale for the small ones.
  constexpr int64_t kWidth = 16;
  const std::vector<float> points = {-200, -30, -10.5, -7.5, -4,  -3,  -1,   -0.125, 0,  0x1p-7,
                                     0.5,  1,   2.75,  6.5,  7.5, 9.5, 10.5, 30,     200};
  const int64_t count = std::ssize(points);
  std::vector<float> pairs(count * count * 2 * kWidth);
  for (int64_t token = 0; token < count * count; ++token) {
    pairs[token * 2 * kWidth + token % kWidth] = points[token / count];
    pairs[token * 2 * kWidth + token % kWidth + kWidth] = points[token % count];
  }
  const Routes routes(1, std::vector<int64_t>(count * count), std::vector(count * count, 1.0F));
  for (const Activation& activation : kEveryActivation) {
    const Expert expert = transparent_expert(kWidth, activation.is_gated());
    const Moe layer = moe_of({&expert, 1}, {.activation = activation});
    for (const DType dtype : {DType::F32, DType::BF16}) {
      const std::vector<float> y = run(layer, Matrix(dtype, 2 * kWidth, pairs), routes).values();
      for (int64_t token = 0; token < count * count; ++token) {
        const float gate = points[token / count];
        const float up = points[token % count];
        const double expected = reference::activate(activation, gate, up);
        ASSERT_NEAR(y[token * 2 * kWidth + token % kWidth], expected,
                    0x1p-7 * std::abs(expected) + 1e-6)
            << text("{} of {} and {}", to_string(activation.kind), gate, up);
      }
    }
  }
}

}  // namespace
}  // namespace sprat::test
