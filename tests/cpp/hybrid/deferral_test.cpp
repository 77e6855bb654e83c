#include <gtest/gtest.h>

#include "core/expect_error.h"
#include "hybrid/support.h"

namespace sprat::test {
namespace {

/// On a GPU, its layers are hybrid.
class Deferring : public OnEachPath {
 protected:
  void SetUp() override {
    OnEachPath::SetUp();
    if (device().is_cuda()) on_gpu = {1, 4, 6};
    for (int layer = 0; layer < 3; ++layer) {
      experts.push_back(random_experts(dice, schemes::kInt4, 8, 256, 128));
      layers.push_back(
          moe_of(experts.back(), {.hybrid = {.gpu_experts = on_gpu, .stream_from_tokens = 2}}));
    }
  }

  /// The worst layer's error in one step through them all.
  double step(int64_t tokens, int64_t deferred, DType dtype = DType::BF16) {
    DeferredChain chain;
    double worst = 0;
    for (size_t layer = 0; layer < layers.size(); ++layer) {
      const Matrix x = random_input(dice, dtype, tokens, 256);
      const Routes routes = random_routes(dice, tokens, 4, 8);
      const auto expected =
          chain.next(experts[layer], x, routes, layer + 1 < layers.size() ? deferred : 0, on_gpu);
      worst = std::max(worst, relative_error(run(layers[layer], x, routes).values(), expected));
    }
    return worst;
  }

  void link(int routes) {
    layers[0].defer_to(layers[1], routes);
    layers[1].defer_to(layers[2], routes);
  }

  Dice dice{1};
  std::vector<int32_t> on_gpu;
  std::vector<std::vector<Expert>> experts;
  std::vector<Moe> layers;
};
SPRAT_ON_PATHS(Deferring, all_paths());

TEST_P(Deferring, LightRoutesJoinTheNextLayerAndTheLastKeepsItsOwn) {
  EXPECT_LT(step(5, 0), kWideMoeTolerance);
  for (const int routes : {1, 3, 4, 0}) {
    link(routes);
    for (const int64_t tokens : {1, 5, 32}) {
      EXPECT_LT(step(tokens, routes), kWideMoeTolerance) << routes << " of " << tokens << " tokens";
    }
  }
}

TEST_P(Deferring, PromptsDeferNothing) {
  link(2);
  EXPECT_LT(step(33, 0), kWideMoeTolerance);
  // On the CPU, and in two passes that would each be short enough.
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    layers[layer] =
        moe_of(experts[layer], {.hybrid = {.gpu_experts = on_gpu, .stream_from_tokens = 99}});
  }
  link(2);
  for (const int64_t tokens : {56, 63, 64})
    EXPECT_LT(step(tokens, 0, DType::F32), kWideMoeTolerance);
}

TEST_P(Deferring, AnAbandonedStepLeavesNoTrace) {
  link(2);
  for (const int64_t tokens : {3, 40}) {
    run(layers[0], random_input(dice, DType::BF16, 3, 256), random_routes(dice, 3, 4, 8));
    EXPECT_LT(step(tokens, tokens == 3 ? 2 : 0), kWideMoeTolerance);
  }
}

TEST_P(Deferring, LayersThatCannotFollowAreRefused) {
  Moe narrower = moe_of(random_experts(dice, schemes::kInt4, 8, 128, 128), {.hybrid = {on_gpu}});
  EXPECT_ERROR(layers[0].defer_to(narrower, 1), "the same width");
  EXPECT_ERROR(layers[0].defer_to(layers[0], 1), "another layer");
  EXPECT_ERROR(layers[0].defer_to(layers[1], -1), "cannot defer -1");
}

}  // namespace
}  // namespace sprat::test
