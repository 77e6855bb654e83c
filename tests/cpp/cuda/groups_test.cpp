// Every way of grouping a mixture-of-experts layer's routes, and not only those chosen here.

#include <gmock/gmock.h>

#include "core/text.h"
#include "cuda/gpu_experts.h"
#include "support/experts.h"
#include "support/schemes.h"

namespace sprat::test {
namespace {

using Groupings = OnEachPath;
SPRAT_ON_PATHS(Groupings, gpu_paths());

/// Nothing, if that grouping cannot run the call.
std::optional<Matrix> run_grouped(const cuda::GpuExperts& layer, const Matrix& x,
                                  const Routes& routes, cuda::Grouping grouping, bool rounds) {
  const DeviceMatrix ids(routes.ids, Device::cuda());
  const DeviceMatrix weights(routes.weights, Device::cuda());
  bool ran = false;
  const Matrix y =
      run_guarded(Device::cuda(), x, x.columns, layer.workspace_bytes(x.rows, routes.top_k()),
                  [&](const auto& input, const auto& output, auto workspace) {
                    ran = layer.try_forward(input, {ids.view(), weights.view()}, output,
                                            {workspace}, grouping, rounds);
                  });
  return ran ? std::optional(y) : std::nullopt;
}

/// Expert 0 is busy, so that wide groups fill up, and some routes are skipped.
Routes skewed_routes(Dice& dice, int64_t tokens, int64_t experts) {
  Routes routes = random_routes(dice, tokens, 2, experts);
  for (int64_t token = 0; token < tokens; ++token) {
    if (token % 8 != 0) routes.set_id(token, 0, 0);
    if (token % 11 == 5) routes.set_id(token, 1, -1);
  }
  return routes;
}

void check_groupings(const std::vector<Expert>& experts, const Matrix& x, const Routes& routes) {
  const Scheme& scheme = experts.front().up.scheme();
  const cuda::GpuExperts layer(experts, {.device = Device::cuda()}, {});
  for (const Activations mode : {Activations::Wide, Activations::Declared}) {
    if (mode == Activations::Declared && !scheme.input.is_quantized()) continue;
    const auto expected = reference::moe(experts, x.view(), routes.view(), {.activations = mode});
    int groupings_run = 0;
    for (const cuda::Grouping grouping : cuda::kGroupings) {
      const auto y = run_grouped(layer, x, routes, grouping, mode == Activations::Declared);
      if (!y) continue;
      ++groupings_run;
      EXPECT_LT(relative_error(y->values(), expected), moe_tolerance(scheme, mode))
          << text("{}, {}, {} tokens of {}, groups of {} by {}", to_string(scheme), to_string(mode),
                  x.rows, x.columns, grouping.most_slots, grouping.granule);
    }
    EXPECT_GE(groupings_run, 4);
  }
}

/// One for each of the wgmma kernel's loops.
const std::array kLoopSchemes{schemes::kAwq, schemes::kW8a8, schemes::kFp8, schemes::kFp8Block,
                              schemes::kW4afp8};

TEST_P(Groupings, EachMatchesTheReference) {
  Dice dice(1);
  for (const Scheme& scheme : schemes::kAll) {
    const auto experts = random_experts(dice, scheme, 5, 400, 136, {.biases = true});
    for (const int64_t tokens : {64, 290}) {
      const Matrix x = random_input(dice, tokens == 64 ? DType::F16 : DType::BF16, tokens, 400);
      check_groupings(experts, x, skewed_routes(dice, tokens, 5));
    }
  }
}

/// Each width has a loop of its own.
TEST_P(Groupings, GroupsOfEveryWidthMatchTheReference) {
  constexpr int kExperts = 16;
  std::vector<int> ids;
  for (int expert = 0; expert < kExperts; ++expert)
    ids.insert(ids.end(), 16 * expert + 1 + expert, expert);
  Dice dice(3);
  Routes routes = random_routes(dice, std::ssize(ids), 1, kExperts);
  for (int64_t token = 0; token < std::ssize(ids); ++token) routes.set_id(token, 0, ids[token]);
  for (const Scheme& scheme : kLoopSchemes) {
    const Matrix x = random_input(dice, DType::BF16, std::ssize(ids), 384);
    check_groupings(random_experts(dice, scheme, kExperts, 384, 128), x, routes);
  }
}

/// So that tokens are copied by slot, and pairs of blocks share them: for gate and up, then for
/// down.
TEST_P(Groupings, FewExpertsWithManyRowsMatchTheReference) {
  Dice dice(4);
  for (const Scheme& scheme : kLoopSchemes) {
    for (const auto& [hidden, intermediate] : {std::pair{256, 4160}, {8320, 128}}) {
      const Matrix x = random_input(dice, DType::BF16, 600, hidden);
      check_groupings(random_experts(dice, scheme, 3, hidden, intermediate), x,
                      skewed_routes(dice, x.rows, 3));
    }
  }
}

/// A block looks up 32 of its tasks at a time.
TEST_P(Groupings, BlocksThatTakeOverThirtyTwoTasksMatchTheReference) {
  constexpr int kExperts = 512;
  Dice dice(7);
  const Matrix x = random_input(dice, DType::BF16, 1000, 2600);
  check_groupings(random_experts(dice, schemes::kW8a8, kExperts, x.columns, 8), x,
                  random_routes(dice, x.rows, 2, kExperts));
}

TEST_P(Groupings, ManyRoutesTakeTheirOwnExpertsActOrder) {
  Dice dice(6);
  const Matrix x = random_input(dice, DType::BF16, 1200, 1000);
  check_groupings(random_experts(dice, schemes::kActOrder, 3, 1000, 264), x,
                  skewed_routes(dice, x.rows, 3));
}

TEST_P(Groupings, OneTokensRoutesAreSummedInTheProduct) {
  Dice dice(5);
  for (const Scheme& scheme : kLoopSchemes) {
    const auto experts = random_experts(dice, scheme, 5, 2048, 256, {.biases = true});
    const cuda::GpuExperts layer(experts, {.device = device()}, {});
    EXPECT_THAT(layer.launch(1, 4, DType::BF16).kernel, ::testing::EndsWith("and sum"));
    Routes routes = random_routes(dice, 1, 4, 5);
    routes.set_id(0, 1, -1);
    check_groupings(experts, random_input(dice, DType::BF16, 1, 2048), routes);
  }
}

/// The width of the group that a route lands in depends on the other tokens and on timing.
TEST_P(Groupings, ATokensBitsDoNotDependOnTheOthersRoutes) {
  constexpr int64_t kTokens = 290;
  constexpr int64_t kKept = 20;
  Dice dice(2);
  for (const Scheme& scheme :
       {schemes::kAwq, schemes::kW8a8, schemes::kFp8Block, schemes::kW4afp8}) {
    const cuda::GpuExperts layer(random_experts(dice, scheme, 4, 512, 256), {.device = device()},
                                 {});
    const Matrix x = random_input(dice, DType::BF16, kTokens, 512);
    const Routes crowded = skewed_routes(dice, kTokens, 4);
    Routes sparse = crowded;
    for (int64_t route = 2 * kKept; route < 2 * kTokens; ++route)
      sparse.set_id(route / 2, route % 2, -1);
    for (const cuda::Grouping grouping : cuda::kGroupings) {
      const auto among_many = run_grouped(layer, x, crowded, grouping, true);
      if (!among_many) continue;
      const auto among_few = run_grouped(layer, x, sparse, grouping, true);
      EXPECT_TRUE(std::ranges::equal(std::span(among_many->bytes).first(x.offset(kKept, 0)),
                                     std::span(among_few->bytes).first(x.offset(kKept, 0))))
          << text("{}, groups of {} by {}", to_string(scheme), grouping.most_slots,
                  grouping.granule);
    }
  }
}

TEST(GroupList, HoldsTheGroupsOfAnyRouting) {
  Dice dice(3);
  for (int round = 0; round < 2000; ++round) {
    const auto experts = static_cast<int>(dice.roll(1, 300));
    const auto routes = static_cast<int>(dice.roll(1, dice.pick({20, 5000})));
    std::vector<int> counts(dice.roll(1, experts));
    for (int route = 0; route < routes; ++route) ++counts[dice.roll(0, std::ssize(counts) - 1)];
    const cuda::Grouping grouping = cuda::kGroupings[dice.roll(1, std::size(cuda::kGroupings) - 1)];
    int room = cuda::GroupList(grouping, routes, experts).most;
    for (const int count : counts) {
      int left = count;
      for (int group = 0; group < grouping.groups(count); ++group, --room) {
        ASSERT_GT(left, 0);
        ASSERT_LE(grouping.size(count, group), grouping.most_slots);
        left -= grouping.size(count, group);
      }
      ASSERT_LE(left, 0);
    }
    ASSERT_GE(room, 0) << "round " << round;
  }
}

}  // namespace
}  // namespace sprat::test
