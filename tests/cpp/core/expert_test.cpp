// Slices of experts, and the references for experts and routers against values from torch.

#include <gmock/gmock.h>

#include "core/activate.h"
#include "core/expect_error.h"
#include "sprat/reference.h"
#include "support/random_experts.h"
#include "support/schemes.h"

namespace sprat::test {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::Pointwise;

TEST(ActivationFunctions, TheReferenceAgreesWithTorch) {
  using enum Activation::Kind;
  constexpr double kGates[] = {-3, 0.5, 12};
  constexpr double kUps[] = {2, -9, 30};
  const std::pair<Activation, std::array<double, 3>> cases[] = {
      {{Silu}, {-0.284555239, -2.80106699, 359.997788}},
      {{Gelu}, {-0.00809938819, -3.11158108, 360}},
      {{GeluTanh}, {-0.00727478416, -3.11142609, 360}},
      {{GptOss, 7}, {-0.0542139291, -2.10233062, 55.999625}},
      {{Relu2}, {4, 0, 900}},
      {{Situ}, {-0.240467171, -2.6721184, 82.9526883}},
      {{Silu, 10}, {-0.284555239, -2.80106699, 99.9954602}},
      {{.kind = Situ, .linear_beta = 0}, {-0.240979949, -2.78656871, 119.405837}}};
  for (const auto& [activation, values] : cases) {
    for (size_t i = 0; i < values.size(); ++i) {
      EXPECT_NEAR(reference::activate(activation, kGates[i], kUps[i]), values[i],
                  1e-6 * std::abs(values[i]))
          << to_string(activation.kind);
    }
  }
}

TEST(ActivationFunctions, TheKernelsFormulasAgreeWithTheReference) {
  Dice dice(1);
  for (const Activation& activation : kEveryActivation) {
    for (int round = 0; round < 20000; ++round) {
      const float gate = dice.normal() * dice.pick({0.01F, 1.0F, 5.0F, 100.0F});
      const float up = dice.normal() * dice.pick({0.01F, 1.0F, 30.0F});
      const double expected = reference::activate(activation, gate, up);
      ASSERT_NEAR(activate(activation, gate, up), expected, 2e-5 * std::abs(expected) + 1e-9)
          << to_string(activation.kind) << " of " << gate << " and " << up;
    }
    EXPECT_TRUE(std::isnan(activate(activation, 1, NAN)));
    EXPECT_EQ(std::isnan(activate(activation, NAN, 1)), activation.is_gated());
  }
}

TEST(MoeReference, SumsWeightedExpertsOrExpertsOfWeightedInputs) {
  const auto scalar = [](float value) {
    return Weight::plain(Tensor::owning(DType::F32, {1, 1}, std::vector{value}));
  };
  // 3 (2x + 1)^2 + 10, and x^2.
  const Expert experts[] = {{std::nullopt, scalar(2), scalar(3), {}, {1}, {10}},
                            {std::nullopt, scalar(1), scalar(1)}};
  const Matrix x(DType::F32, 1, std::vector{4.0F});
  const Routes routes(4, std::vector<int64_t>{0, 1, -1, 1}, std::vector{0.5F, 2.0F, NAN, 1.0F});
  MoeOptions options{.activations = Activations::Wide, .activation = {Activation::Kind::Relu2}};
  EXPECT_THAT(reference::moe(experts, x.view(), routes.view(), options),
              ElementsAre(126.5 + 32 + 16));
  options.weight_on_input = true;
  EXPECT_THAT(reference::moe(experts, x.view(), routes.view(), options), ElementsAre(85 + 64 + 16));
  options.activations = Activations::Auto;
  EXPECT_ERROR(reference::moe(experts, x.view(), routes.view(), options), "use wide or declared");
}

TEST(RouterReference, AgreesWithTorch) {
  const Matrix logits(DType::F32, 4, std::vector{1.0F, -2.0F, 3.0F, 0.5F});
  const auto expect = [&](const RouterOptions& options, const std::vector<int32_t>& ids,
                          const std::vector<double>& weights) {
    const reference::Routes routes = reference::route(logits.view(), 2, options);
    EXPECT_EQ(routes.ids, ids);
    EXPECT_THAT(routes.weights, Pointwise(DoubleNear(1e-7), weights));
  };
  expect({.renormalize = false}, {2, 0}, {0.81688786, 0.11055375});
  expect({.scale = 2}, {2, 0}, {2 * 0.88079708, 2 * 0.11920292});
  expect({.scoring = Scoring::SqrtSoftplus, .renormalize = false}, {2, 0}, {1.74602043, 1.1459763});
  // With the bias the scores are 1.23, 0.12, 0.95 and 0.62.
  const float bias[] = {0.5F, 0, 0, 0};
  expect({Scoring::Sigmoid, bias, 1, 1, 2, false}, {0, 2}, {0.73105858, 0.95257413});
  expect({Scoring::Sigmoid, bias, 2, 1, 2, false}, {2, 3}, {0.95257413, 0.62245933});
  expect({Scoring::Sigmoid, bias, 2, 1, 1, false}, {0, 1}, {0.73105858, 0.11920292});
}

TEST(ReorderedWeights, HoldTheSameValuesInTheirNewPlaces) {
  for (int seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    StoredWeight stored = random_stored_weight(dice, any_scheme(dice), dice.roll(1, 150),
                                               dice.roll(1, 300), {.input_scales = true});
    if (dice.flip()) stored.row_scales = random_floats(dice, stored.rows);
    Weight weight(stored);
    if (dice.flip()) weight = weight.slice(dice.range(stored.rows), dice.range(stored.columns));
    std::vector<int32_t> rows(dice.roll(1, 80));
    for (int32_t& row : rows) row = static_cast<int32_t>(dice.roll(0, weight.rows() - 1));
    const std::vector<int32_t> columns = weight.group_order();
    const Weight moved = dice.flip() ? weight.select_rows(rows).in_group_order()
                                     : weight.in_group_order().select_rows(rows);

    const std::vector<float> values = weight.dequantize();
    std::vector<float> expected;
    for (const int32_t row : rows) {
      for (const int32_t k : columns) expected.push_back(values[row * weight.columns() + k]);
    }
    ASSERT_EQ(moved.dequantize(), expected) << "seed " << seed;
    ASSERT_TRUE(std::ranges::is_sorted(moved.column_groups()));
    ASSERT_EQ(moved.input_scales().back(), weight.input_scales()[columns.back()]);
    EXPECT_ERROR(weight.select_rows(std::vector{-1}), "cannot take row -1");
  }
}

TEST(ExpertSlices, AddUpToTheExpertEvenWhenTheyAreSlicedAgain) {
  for (int seed = 0; seed < 100; ++seed) {
    Dice dice(seed);
    Scheme down = any_scheme(dice);
    down.act_order = dice.flip();
    const int64_t width = dice.roll(3, 300);
    const Expert whole = random_expert(dice, any_scheme(dice), 20, width,
                                       {.biases = true, .input_scales = true, .down_scheme = down});
    const int64_t cut = dice.roll(1, width - 2);
    const Expert rest = whole.slice({cut, width});
    const Expert parts[] = {whole.slice({0, cut}), rest.slice({0, 1}),
                            rest.slice({1, width - cut})};
    const Matrix x = random_input(dice, DType::F32, 2, 20);
    const Routes routes = random_routes(dice, 2, 1, 1);
    std::vector<double> sum(40);
    for (const Expert& part : parts) {
      add_to(sum, reference::moe({&part, 1}, x.view(), routes.view()));
    }
    ASSERT_LT(relative_error(sum, reference::moe({&whole, 1}, x.view(), routes.view())), 1e-6)
        << "seed " << seed;
  }
}

TEST(ExpertSlices, FoldActOrderUnlessDownRoundsItsInputInGroups) {
  Dice dice(1);
  Scheme scheme = schemes::kActOrder;
  const Expert folded = random_expert(dice, scheme, 8, 512).slice({128, 384});
  EXPECT_FALSE(folded.down.scheme().act_order);
  EXPECT_EQ(folded.down.groups(), (Range{1, 3}));

  scheme.input = schemes::kFp8Block.input;
  const Expert grouped = random_expert(dice, scheme, 8, 512);
  EXPECT_EQ(grouped.slice({128, 384}).down.dequantize(),
            grouped.down.slice({0, 8}, {128, 384}).dequantize());
  EXPECT_ERROR(grouped.slice({128, 513}), "cannot take columns 128 to 513 of 512");
  EXPECT_ERROR(grouped.slice({5, 5}), "a non-empty range");
}

}  // namespace
}  // namespace sprat::test
