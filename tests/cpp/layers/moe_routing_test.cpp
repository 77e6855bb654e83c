// Routings at the edges of what a layer takes, and layers shared between ranks.

#include <gmock/gmock.h>

#include "core/text.h"
#include "support/experts.h"
#include "support/schemes.h"

namespace sprat::test {
namespace {

using MoeRouting = OnEachPath;
SPRAT_ON_PATHS(MoeRouting, all_paths());

TEST_P(MoeRouting, AThousandExpertsWithSixteenRoutes) {
  Dice dice(1);
  const auto experts = random_experts(dice, schemes::kInt4G32, 1024, 64, 32);
  const Moe layer = moe_of(experts);
  for (const int64_t tokens : {1, 7, 300}) {
    const Matrix x = random_input(dice, DType::BF16, tokens, 64);
    Routes routes = random_routes(dice, tokens, 16, 1024);
    routes.set_id(0, 15, 1023);
    EXPECT_LT(error_of(layer, experts, x, routes), kWideMoeTolerance) << tokens;
  }
}

TEST_P(MoeRouting, TheMostExpertsAndRoutes) {
  Dice dice(2);
  const auto experts = random_experts(dice, schemes::kInt4G32, kMostExperts, 16, 8);
  const Moe layer = moe_of(experts);
  for (const int64_t tokens : {1, 40}) {
    Routes routes = random_routes(dice, tokens, kMostRoutes, kMostExperts);
    routes.set_id(0, kMostRoutes - 1, kMostExperts - 1);
    EXPECT_LT(error_of(layer, experts, random_input(dice, DType::F16, tokens, 16), routes),
              kWideMoeTolerance)
        << tokens;
  }
}

TEST_P(MoeRouting, IdleExpertsRepeatedIdsAndSkew) {
  Dice dice(3);
  const auto experts = random_experts(dice, schemes::kAwq, 12, 136, 72, {.biases = true});
  const Moe layer = moe_of(experts);
  for (const int64_t tokens : {1, 3, 20, 330}) {
    const Matrix x = random_input(dice, DType::BF16, tokens, 136);
    for (const int64_t percent : {100, 90}) {
      Routes routes = random_routes(dice, tokens, 4, 12);
      const auto busy = dice.pick<int64_t>({0, 5, 11});
      for (int64_t route = 0; route < 4 * tokens; ++route) {
        if (dice.roll(1, 100) <= percent) routes.set_id(route / 4, route % 4, busy);
      }
      EXPECT_LT(error_of(layer, experts, x, routes), kWideMoeTolerance)
          << text("{} tokens, {}% to expert {}", tokens, percent, busy);
    }
  }
}

TEST_P(MoeRouting, SkippedRoutesAddNothingWhateverTheirWeights) {
  Dice dice(4);
  const auto experts = random_experts(dice, schemes::kInt4G32, 4, 96, 64, {.biases = true});
  // The last two would name experts if they were cut to 32 bits.
  constexpr int64_t kWord = int64_t{1} << 32;
  constexpr int64_t kStrays[] = {-1, 4, 65536, INT32_MAX, INT32_MIN, kWord + 1, -kWord};
  for (const bool on_input : {false, true}) {
    const Moe layer = moe_of(experts, {.weight_on_input = on_input});
    for (const DType id_type : {DType::I32, DType::I64}) {
      for (const int64_t tokens : {2, 9, 90}) {
        const Matrix x = random_input(dice, DType::F16, tokens, 96);
        Routes routes = random_routes(dice, tokens, 3, 4, {id_type});
        for (int64_t route = 0; route < 3 * tokens; ++route) {
          if (route == 3 || (route > 3 && dice.flip())) continue;
          routes.set_id(route / 3, route % 3, kStrays[dice.roll(0, id_type == DType::I64 ? 6 : 4)]);
          routes.weights.set(route / 3, route % 3, dice.pick({NAN, INFINITY}));
        }
        const std::vector<float> y = run(layer, x, routes).values();
        EXPECT_THAT(std::span(y).first(96), ::testing::Each(0));
        EXPECT_LT(relative_error(y, expected_of(layer, experts, x, routes)), kWideMoeTolerance);
      }
    }
  }
}

TEST_P(MoeRouting, ABatchWithNoRoutesGivesZerosAndOneWithNoTokensDoesNothing) {
  Dice dice(5);
  const Moe layer = moe_of(random_experts(dice, schemes::kFp8, 3, 40, 24, {.biases = true}));
  for (const int64_t tokens : {1, 200}) {
    const Routes routes(2, std::vector<int64_t>(2 * tokens, -1), std::vector(2 * tokens, 1.0F));
    EXPECT_THAT(run(layer, Matrix(DType::BF16, tokens, 40), routes).values(), ::testing::Each(0));
  }
  const Routing none{{nullptr, DType::I64, 0, 2, device()}, {nullptr, DType::F32, 0, 2, device()}};
  EXPECT_EQ(layer.workspace_bytes(0, 2), 0);
  EXPECT_NO_THROW(layer.forward({nullptr, DType::F16, 0, 40, device()}, none,
                                {nullptr, DType::F16, 0, 40, device()}, {}));
}

TEST_P(MoeRouting, TensorParallelRanksAddUpAtAnyCuts) {
  for (int seed = 0; seed < 48; ++seed) {
    Dice dice(seed);
    const Scheme scheme = seed < 16 ? schemes::kAll[seed] : any_scheme(dice);
    const int64_t hidden = dice.roll(30, 150);
    const int64_t width = dice.roll(3, 300);
    const Activation activation = any_activation(dice);
    const auto experts = random_experts(
        dice, scheme, 3, hidden, width,
        {.gated = activation.is_gated(), .biases = true, .input_scales = dice.flip()});
    const int64_t second = dice.roll(1, width - 2);
    const int64_t cuts[] = {0, second, dice.roll(second + 1, width - 1), width};
    const Matrix x = random_input(dice, any_activation_type(dice), dice.pick({5, 40}), hidden);
    EXPECT_LT(
        tensor_parallel_error(experts, cuts, x, random_routes(dice, x.rows, 2, 3), activation),
        kWideMoeTolerance)
        << text("seed {}: {}", seed, to_string(scheme));
  }
}

TEST_P(MoeRouting, ExpertParallelRanksAddUp) {
  Dice dice(6);
  const auto experts = random_experts(dice, schemes::kInt4G32, 288, 64, 32, {.biases = true});
  for (const int64_t tokens : {1, 48}) {
    const Matrix x = random_input(dice, DType::BF16, tokens, 64);
    EXPECT_LT(expert_parallel_error(experts, 8, x, random_routes(dice, tokens, 8, 288)),
              kWideMoeTolerance);
  }
}

TEST_P(MoeRouting, SlicesOfActOrderExpertsPackWithoutPadding) {
  constexpr int64_t kWidth = 1024;
  Dice dice(7);
  const auto experts = random_experts(dice, schemes::kActOrder, 2, 1024, kWidth);
  const std::vector<Expert> quarter = slices_of(experts, {kWidth / 4, kWidth / 2});
  int64_t stored = 0;
  for (const Expert& expert : quarter) {
    EXPECT_FALSE(expert.down.scheme().act_order);
    // A slice of rows keeps the whole of g_idx.
    const int64_t g_idx_bytes = expert.up.columns() * int64_t{sizeof(int32_t)};
    stored += expert.gate->nbytes() + expert.up.nbytes() + expert.down.nbytes() + 2 * g_idx_bytes;
  }
  EXPECT_LT(static_cast<double>(moe_of(quarter).nbytes()), 1.05 * static_cast<double>(stored));
}

}  // namespace
}  // namespace sprat::test
