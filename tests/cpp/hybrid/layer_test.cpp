// What a hybrid layer computes, wherever its experts are.

#include <gmock/gmock.h>

#include "core/text.h"
#include "hybrid/captured_call.h"
#include "hybrid/support.h"

namespace sprat::test {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;

using Hybrid = OnEachPath;
SPRAT_ON_PATHS(Hybrid, gpu_paths());

constexpr int64_t kNever = int64_t{1} << 40;

TEST_P(Hybrid, EveryPlacementOfEverySchemeMatchesEagerlyAndFromAGraph) {
  Dice dice(1);
  for (const Scheme& scheme : schemes::kAll) {
    const auto experts = random_experts(dice, scheme, 8, 256, 128, {.unequal_static_scales = true});
    std::vector<int32_t> order = {0, 1, 2, 3, 4, 5, 6, 7};
    dice.shuffle(order);
    for (int count = 0; count <= 8; ++count) {
      const Activations mode = count % 2 == 0 ? Activations::Wide : Activations::Declared;
      const Moe layer = moe_of(
          experts, {.activations = mode,
                    .activation = {Activation::Kind::Silu, 2},
                    .hybrid = {.gpu_experts = std::vector(order.begin(), order.begin() + count),
                               .stream_from_tokens = 64}});
      for (const int64_t tokens : {1, 63, 64, 1}) {
        SCOPED_TRACE(text("{}, {} on the GPU, {} tokens", to_string(scheme), count, tokens));
        const Matrix x = random_input(dice, DType::BF16, tokens, 256);
        const Routes routes = random_routes(dice, tokens, 2, 8);
        const Matrix y = run(layer, x, routes);
        // One token makes the error a noisy figure.
        EXPECT_LT(relative_error(y.values(), expected_of(layer, experts, x, routes)),
                  moe_tolerance(scheme, mode) * (tokens == 1 ? 2 : 1));
        EXPECT_TRUE(CapturedCall(layer, x, routes).replay().bytes == y.bytes);
        if (count < 8) {
          EXPECT_THAT(layer.launch(tokens, 2).kernel, StartsWith(tokens < 64 ? "CPU" : "streamed"));
        }
      }
    }
  }
}

TEST_P(Hybrid, AnyLayerMatchesBeforeAndAfterItsExpertsMove) {
  int64_t moves = 0;
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    auto [options, experts] = AnyMoe(dice);
    const int64_t count = std::ssize(experts);
    auto& on_gpu = options.hybrid.gpu_experts.emplace();
    for (int32_t expert = 1; expert < count; ++expert) {
      if (dice.flip()) on_gpu.push_back(expert);
    }
    options.hybrid.stream_from_tokens = dice.flip() ? 1 : kNever;
    Moe layer = moe_of(experts, options);
    const int64_t tokens = dice.pick({24, 70, 300});
    const int64_t top_k = dice.pick({1, 2, 6});
    const Matrix x = random_input(dice, any_activation_type(dice), tokens, layer.hidden_features(),
                                  {.gap = dice.pick({0, 5})});
    const RouteOptions types{dice.pick({DType::I32, DType::I64}), any_activation_type(dice),
                             dice.pick({0, 3})};
    const double tolerance =
        loosest_tolerance(experts, layer.launch(tokens, top_k, x.dtype).activations);
    const auto error_among = [&](int64_t ids) {
      return error_of(layer, experts, x, random_routes(dice, tokens, top_k, ids, types));
    };
    EXPECT_LT(error_among(count + 1), tolerance) << "seed " << seed;
    EXPECT_LT(error_among(1), tolerance) << "seed " << seed;
    moves += layer.rebalance();
    EXPECT_LT(error_among(count), tolerance) << "seed " << seed;
  }
  EXPECT_GT(moves, 40);
}

TEST_P(Hybrid, ManyBatchesStreamAndLongPromptsGoInPasses) {
  Dice dice(1);
  const auto experts = random_experts(dice, schemes::kBf16, 13, 1024, 512, {.biases = true});
  const Matrix x = random_input(dice, DType::BF16, 17000, 1024);
  const Routes routes = random_routes(dice, x.rows, 2, 13);
  for (const int64_t threshold : {int64_t{1}, kNever}) {
    const Moe layer =
        moe_of(experts, {.hybrid = {.gpu_experts = {{5}}, .stream_from_tokens = threshold}});
    const Matrix y = run(layer, x, routes);
    for (const int64_t first : {0, 8490, 16980}) {
      const Range some{first, first + 20};
      EXPECT_LT(relative_error(y.some_rows(some).values(),
                               expected_of(layer, experts, x.some_rows(some), routes.of(some))),
                kWideMoeTolerance);
    }
    EXPECT_TRUE(CapturedCall(layer, x, routes).replay().bytes == y.bytes);
  }
}

TEST_P(Hybrid, PlacementFollowsUseUnderACapturedGraph) {
  Dice dice(1);
  const auto experts = random_experts(dice, schemes::kActOrder, 64, 256, 128);
  std::vector<int32_t> first_eight(8);
  std::iota(first_eight.begin(), first_eight.end(), 0);
  Moe layer = moe_of(experts, {.hybrid = {.gpu_experts = first_eight, .stream_from_tokens = 100}});
  const Matrix x = random_input(dice, DType::BF16, 100, 256);
  const Routes anywhere = random_routes(dice, 100, 2, 64);
  const CapturedCall decoding(layer, x.some_rows({0, 50}), anywhere.of({0, 50}));
  const CapturedCall streaming(layer, x, anywhere);
  const Matrix at_first = decoding.replay();
  const auto expected = expected_of(layer, experts, x, anywhere);

  for (const int32_t first_busy : {40, 13, 0}) {
    layer.rebalance(0);
    Routes routes = random_routes(dice, 200, 2, 8);
    std::vector<int64_t> counts(64);
    for (int64_t route = 0; route < 400; ++route) {
      routes.set_id(route / 2, route % 2, routes.id(route / 2, route % 2) + first_busy);
      ++counts[routes.id(route / 2, route % 2)];
    }
    for (int64_t token = 0; token < 200; ++token)
      run(layer, x.some_rows({0, 1}), routes.of({token, token + 1}));
    const HybridUsage usage = layer.usage();
    EXPECT_EQ(usage.routes, counts);
    EXPECT_EQ(usage.cpu_calls, 200);
    EXPECT_EQ(layer.rebalance(), 8);
    std::vector<int32_t> busy(8);
    std::iota(busy.begin(), busy.end(), first_busy);
    EXPECT_EQ(layer.gpu_experts(), busy);
    EXPECT_LT(relative_error(streaming.replay().values(), expected), kWideMoeTolerance);
    EXPECT_LT(relative_error(decoding.replay().values(), std::span(expected).first(50 * 256)),
              kWideMoeTolerance);
  }
  // The first eight have been to the CPU and back. The others sum in another order.
  EXPECT_LT(relative_error(decoding.replay().values(), at_first.values()), 1e-3);
}

TEST_P(Hybrid, EachExpertIsStoredOnce) {
  Dice dice(1);
  const auto experts = random_experts(dice, schemes::kInt4, 16, 2048, 1024);
  const auto whole = static_cast<double>(Moe(experts).nbytes());
  const Moe layer = moe_of(experts, {.hybrid = {.gpu_experts = {{0, 2, 4, 6, 8, 10, 12, 14}}}});
  EXPECT_NEAR(layer.host_nbytes() / whole, 0.5, 0.025);
  EXPECT_NEAR(layer.nbytes() / whole, 1, 0.03);
}

TEST_P(Hybrid, AsManyFitAsTheBudgetHolds) {
  Dice dice(1);
  const auto experts = random_experts(dice, schemes::kInt4, 16, 1024, 512);
  const std::vector<ExpertLayerSize> sizes(100, {experts[0], 16});
  const auto fit = [&](size_t bytes) { return experts_that_fit(sizes, device(), bytes, 512, 4); };
  const auto taken = [&](int64_t count) {
    std::vector<int32_t> on_gpu(count);
    std::iota(on_gpu.begin(), on_gpu.end(), 0);
    const Moe layer = moe_of(experts, {.hybrid = {.gpu_experts = on_gpu, .stream_from_tokens = 1}});
    return 100 * (layer.nbytes() - layer.host_nbytes()) + layer.workspace_bytes(512, 4);
  };
  EXPECT_EQ(fit(0), 0);
  EXPECT_EQ(fit(taken(16)), 16);
  const size_t budget = taken(16) / 2;
  EXPECT_LE(taken(fit(budget)), budget);
  EXPECT_GT(taken(fit(budget) + 1), budget);
}

}  // namespace
}  // namespace sprat::test
