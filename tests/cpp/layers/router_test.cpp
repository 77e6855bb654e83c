#include <gmock/gmock.h>

#include <set>

#include "core/expect_error.h"
#include "core/text.h"
#include "support/experts.h"
#include "support/schemes.h"

namespace sprat::test {
namespace {

/// The router has one kernel for each device.
std::vector<std::string> router_paths() {
  std::vector<std::string> paths = {"scalar"};
  if (!gpu_paths().empty()) paths.push_back(gpu_paths().front());
  return paths;
}

using Router = OnEachPath;
SPRAT_ON_PATHS(Router, router_paths());

/// A random router, and a `top_k` that it can serve.
struct AnyRouter {
  explicit AnyRouter(Dice& dice) {
    options = {.scoring = dice.pick({Scoring::Softmax, Scoring::Sigmoid, Scoring::SqrtSoftplus}),
               .groups = dice.pick({1, 1, 1, 2, 3, 8, 8, 40}),
               .renormalize = dice.flip(),
               .scale = dice.pick({1.0F, 2.5F})};
    const auto size = dice.pick<int64_t>({dice.roll(1, 5), 32, dice.roll(6, 100)});
    experts = options.groups * size;
    options.top_groups = static_cast<int>(dice.roll(1, options.groups));
    options.group_score_terms = size > 1 && dice.flip() ? 2 : 1;
    top_k =
        std::min(dice.pick<int64_t>({1, 8, dice.roll(1, kMostRoutes)}), options.top_groups * size);
    bias = random_floats(dice, dice.flip() ? experts : 0);
    for (float& value : bias) value /= 4;
    if (!bias.empty()) options.correction_bias = bias.data();
  }

  RouterOptions options;
  int64_t experts;
  int64_t top_k;
  std::vector<float> bias;
};

/// Returns how many tokens take other experts than the reference's, or in another order, and
/// expects the rest to have its weights.
int64_t tokens_that_differ(const Matrix& logits, int64_t top_k, const RouterOptions& options) {
  const Routes found = routes_for(logits, top_k, options);
  const std::vector<float> weights = found.weights.values();
  const reference::Routes expected = reference::route(logits.view(), top_k, options);
  int64_t different = 0;
  for (int64_t token = 0; token < logits.rows; ++token) {
    bool same = true;
    for (int64_t slot = 0; slot < top_k; ++slot) {
      same &= found.id(token, slot) == expected.ids[token * top_k + slot];
    }
    different += same ? 0 : 1;
    for (int64_t at = token * top_k; same && at < (token + 1) * top_k; ++at) {
      EXPECT_NEAR(weights[at], expected.weights[at], 1e-5 * expected.weights[at] + 1e-30);
    }
  }
  return different;
}

TEST_P(Router, AnyRouterMatchesTheReference) {
  int64_t different = 0;
  for (int seed = 0; seed < 400; ++seed) {
    Dice dice(seed);
    const AnyRouter router(dice);
    const Matrix logits = random_input(dice, any_activation_type(dice), dice.pick({1, 3, 6, 21}),
                                       router.experts, {.gap = dice.pick({0, 3})});
    SCOPED_TRACE(text("seed {}", seed));
    const int64_t here = tokens_that_differ(logits, router.top_k, router.options);
    // Only sums are rounded before they are compared.
    const bool sums = !router.bias.empty() || router.options.top_groups < router.options.groups;
    EXPECT_LE(here, sums ? 1 : 0);
    different += here;
  }
  EXPECT_LE(different, 6) << "of about 3,000 tokens; few have scores too close for fp32";
}

TEST_P(Router, TheLargestSizes) {
  Dice dice(1);
  const Matrix wide = random_input(dice, DType::F32, 5, kMostExperts);
  EXPECT_EQ(tokens_that_differ(wide, kMostRoutes, {.renormalize = false}), 0);
  EXPECT_EQ(tokens_that_differ(wide, kMostRoutes,
                               {.groups = kMostExperts, .top_groups = 70, .group_score_terms = 1}),
            0);
  EXPECT_EQ(tokens_that_differ(random_input(dice, DType::BF16, 4099, 128), 8, {}), 0);
}

std::vector<int64_t> choice_of(const std::vector<float>& logits, int64_t top_k,
                               const RouterOptions& options = {}) {
  const Routes routes = routes_for({DType::F32, std::ssize(logits), logits}, top_k, options);
  std::vector<int64_t> ids(top_k);
  for (int64_t slot = 0; slot < top_k; ++slot) ids[slot] = routes.id(0, slot);
  return ids;
}

TEST_P(Router, TheLowerIdWinsATie) {
  using ::testing::ElementsAre;
  std::vector<float> logits(70, -0.0F);
  logits[1] = 0;
  logits[65] = logits[33] = logits[34] = 1;
  EXPECT_THAT(choice_of(logits, 5), ElementsAre(33, 34, 65, 0, 1));
  EXPECT_THAT(choice_of(std::vector(8, 1.0F), 4, {.groups = 4, .top_groups = 2}),
              ElementsAre(0, 1, 2, 3));
}

TEST_P(Router, ScoresThatSaturateKeepTheOrderOfTheirLogits) {
  using ::testing::ElementsAre;
  EXPECT_THAT(choice_of({30, 50, 40}, 2, {.scoring = Scoring::Sigmoid}), ElementsAre(1, 2));
  EXPECT_THAT(choice_of({-INFINITY, -300, 500, -200}, 4), ElementsAre(2, 3, 1, 0));
  for (const Scoring scoring : {Scoring::Softmax, Scoring::Sigmoid, Scoring::SqrtSoftplus}) {
    const std::vector<float> logits = {1e4, -1e4, 90, -INFINITY, -1e4, -1e4, -1e4, -1e4};
    EXPECT_EQ(tokens_that_differ({DType::F32, 4, logits}, 4, {.scoring = scoring}), 0);
  }
}

TEST_P(Router, ExcludedGroupsLoseEvenToNegativeScores) {
  const std::vector<float> bias = {-2, -3, -5, -5};
  EXPECT_THAT(choice_of({0, 0, 9, 9}, 2, {Scoring::Sigmoid, bias.data(), 2, 1}),
              ::testing::ElementsAre(0, 1));
}

TEST_P(Router, NonFiniteLogitsGiveDistinctIdsAndStayInTheirToken) {
  for (int seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const AnyRouter router(dice);
    Matrix logits = random_input(dice, any_activation_type(dice), 5, router.experts);
    const Routes clean = routes_for(logits, router.top_k, router.options);
    const int64_t token = dice.roll(0, 4);
    const float poison = dice.pick({NAN, -NAN, INFINITY, -INFINITY});
    const Range spoiled = dice.flip() ? Range{0, router.experts} : dice.range(router.experts);
    for (int64_t id = spoiled.begin; id < spoiled.end; ++id) logits.set(token, id, poison);
    const Routes routes = routes_for(logits, router.top_k, router.options);

    SCOPED_TRACE(text("seed {}", seed));
    std::set<int64_t> ids;
    for (int64_t slot = 0; slot < router.top_k; ++slot) ids.insert(routes.id(token, slot));
    ASSERT_EQ(std::ssize(ids), router.top_k);
    ASSERT_TRUE(*ids.begin() >= 0 && *ids.rbegin() < router.experts);
    ASSERT_TRUE(!std::isnan(poison) || std::isnan(routes.weights.values()[token * router.top_k]));
    for (const Range others : {Range{0, token}, Range{token + 1, 5}}) {
      ASSERT_EQ(routes.of(others).ids.bytes, clean.of(others).ids.bytes);
      ASSERT_EQ(routes.of(others).weights.bytes, clean.of(others).weights.bytes);
    }
  }
}

TEST(RouterArguments, AreChecked) {
  const Matrix logits(DType::F32, 3, 8);
  Matrix ids(DType::I32, 3, 2);
  Matrix weights(DType::F32, 3, 2);
  ConstMatrixView in = logits.view();
  MatrixView chosen = ids.output();
  MatrixView factors = weights.output();
  const auto call = [&](const RouterOptions& options) { route(in, options, chosen, factors); };
  EXPECT_NO_THROW(call({}));
  EXPECT_NO_THROW(route({nullptr, DType::F16, 0, 8}, {}, {nullptr, DType::I32, 0, 2},
                        {nullptr, DType::F32, 0, 2}));
  EXPECT_ERROR(call({.groups = 3}), "cannot cut 8 experts into 3 equal groups");
  EXPECT_ERROR(call({.groups = 0}), "into 0 equal groups");
  EXPECT_ERROR(call({.groups = 2, .top_groups = 3}), "cannot keep the best 3 of 2 groups");
  EXPECT_ERROR(call({.groups = 8, .top_groups = 4}), "a group of 1 experts by its best 2");
  EXPECT_ERROR(call({.groups = 8, .group_score_terms = 1}), "cannot choose 2 of 1 experts");
  EXPECT_ERROR(call({.scale = NAN}), "a scale of nan");
  factors.dtype = DType::BF16;
  EXPECT_ERROR(call({}), "routing weights is bfloat16, needed float32");
  chosen.rows = 2;
  EXPECT_ERROR(call({}), "expert ids is [2, 2], needed [3, 2]");
  chosen.columns = 0;
  EXPECT_ERROR(call({}), "a top_k of 0");
  in.columns = kMostExperts + 1;
  EXPECT_ERROR(call({}), "logits for 4097 experts");
}

}  // namespace
}  // namespace sprat::test
