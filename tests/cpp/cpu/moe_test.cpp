// The CPU's schedule of a mixture of experts: shared inputs, waves, threads and modes.

#include <gtest/gtest.h>

#include "core/activate.h"
#include "sprat/thread_pool.h"
#include "support/experts.h"
#include "support/pretend_threads.h"
#include "support/schemes.h"

namespace sprat::test {
namespace {

/// One route's output from a linear layer for each weight, and the activation between them. A layer
/// takes the method of an average expert when it gets that expert's `tokens`.
std::vector<float> through_linear_layers(const Expert& expert, std::span<const float> input,
                                         const MoeOptions& options, int64_t tokens) {
  const auto project = [&](const Weight& weight, std::span<const float> row, auto& bias) {
    const Linear layer(weight, {.activations = options.activations, .bias = bias});
    std::vector<float> rows(row.begin(), row.end());
    rows.resize(tokens * row.size());
    std::vector<float> outputs = run(layer, Matrix(DType::F32, std::ssize(row), rows)).values();
    outputs.resize(weight.rows());
    return outputs;
  };
  std::vector<float> up = project(expert.up, input, expert.up_bias);
  const std::vector<float> gate = expert.gate ? project(*expert.gate, input, expert.gate_bias) : up;
  for (size_t k = 0; k < up.size(); ++k) up[k] = activate(options.activation, gate[k], up[k]);
  return project(expert.down, up, expert.down_bias);
}

/// Mostly of one scheme, so that some weights share their inputs and others do not.
std::vector<Expert> mixed_experts(Dice& dice, int64_t hidden, bool gated) {
  const Scheme usual = any_scheme(dice);
  const auto scheme = [&] { return dice.roll(0, 4) == 0 ? any_scheme(dice) : usual; };
  const int64_t intermediate = dice.roll(1, 150);
  const bool unequal_static_scales = dice.flip();
  std::vector<Expert> experts;
  for (int64_t left = dice.roll(1, 6); left > 0; --left) {
    experts.push_back(random_expert(dice, scheme(), hidden, intermediate,
                                    {.gated = gated,
                                     .biases = dice.flip(),
                                     .input_scales = dice.roll(0, 7) == 0,
                                     .unequal_static_scales = unequal_static_scales,
                                     .up_scheme = scheme(),
                                     .down_scheme = scheme()}));
  }
  return experts;
}

using MoeSchedule = OnEachPath;
SPRAT_ON_PATHS(MoeSchedule, cpu_paths());

TEST_P(MoeSchedule, GivesTheBitsOfLinearLayersSummedInTheOrderOfTheExperts) {
  using enum Activations;
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const MoeOptions options{.activations = dice.pick({Wide, Declared, Int8}),
                             .activation = {.kind = static_cast<Activation::Kind>(seed % 6)},
                             .weight_on_input = dice.roll(0, 3) == 0};
    const int64_t hidden = dice.roll(1, 300);
    const std::vector<Expert> experts = mixed_experts(dice, hidden, options.activation.is_gated());
    const int64_t tokens = dice.roll(1, 5);
    std::vector<float> inputs = random_floats(dice, tokens * hidden);
    inputs.back() *= 1000;  // So that a record has a residual.
    const Routes routes = random_routes(dice, tokens, dice.roll(1, 3), std::ssize(experts) + 1);
    const std::vector<float> weights = routes.weights.values();

    std::vector<float> expected(inputs.size());
    for (int64_t id = 0; id < std::ssize(experts); ++id) {
      for (int64_t route = 0; route < std::ssize(weights); ++route) {
        const int64_t token = route / routes.top_k();
        if (routes.id(token, route % routes.top_k()) != id) continue;
        const float weight = weights[route];
        std::vector<float> row(hidden);
        for (int64_t k = 0; k < hidden; ++k) {
          row[k] = inputs[token * hidden + k] * (options.weight_on_input ? weight : 1);
        }
        row = through_linear_layers(experts[id], row, options,
                                    ceil_div(std::ssize(weights), std::ssize(experts)));
        for (int64_t n = 0; n < hidden; ++n) {
          expected[token * hidden + n] += row[n] * (options.weight_on_input ? 1 : weight);
        }
      }
    }
    EXPECT_EQ(run(Moe(experts, options), Matrix(DType::F32, hidden, inputs), routes).values(),
              expected);
  }
}

TEST_P(MoeSchedule, WavesAndThreadsLeaveTheBitsAlone) {
  Dice dice(1);
  for (const Scheme& scheme : {schemes::kInt4, schemes::kActOrder, schemes::kMxfp4}) {
    const std::vector<Expert> experts = random_experts(dice, scheme, 9, 200, 70);
    const Moe layer(experts);
    const Matrix x = random_input(dice, DType::F32, 600, 200);
    Routes routes = random_routes(dice, x.rows, 3, 10);
    for (int64_t token = 0; token < 450; ++token) routes.set_id(token, 0, 4);
    const Matrix y = run(layer, x, routes);
    EXPECT_LT(relative_error(y.values(), expected_of(layer, experts, x, routes)),
              kWideMoeTolerance);
    for (const int threads : {1, 3, 7, 200}) {
      PretendThreads executor(threads);
      EXPECT_EQ(run(layer, x, routes, executor).bytes, y.bytes) << threads << " threads";
    }
  }
}

TEST_P(MoeSchedule, NodesAndStoredRoutesLeaveTheBitsAlone) {
  Dice dice(5);
  const std::vector<Expert> experts =
      random_experts(dice, schemes::kAwq, 5, 330, 200, {.biases = true});
  const Moe layer(experts);
  PretendThreads alone(1);
  ThreadPool pool({.threads = 4});
  // From no live route, through fewer than tokens, to more than can keep their outputs.
  for (const auto& [tokens, ids] : {std::pair{2, 5000}, {1, 5}, {30, 25}, {7, 6}, {100, 5}}) {
    const Matrix x = random_input(dice, DType::F32, tokens, 330);
    const Routes routes = random_routes(dice, tokens, 3, ids);
    const Matrix y = run(layer, x, routes, alone);
    EXPECT_EQ(run(layer, x, routes, pool).bytes, y.bytes) << tokens << " tokens";
    for (const auto& [threads, nodes] : {std::pair{5, 1}, {4, 2}, {7, 3}, {2, 8}}) {
      PretendThreads executor(threads, nodes);
      const Moe spread(experts, {}, {.executor = &executor});
      EXPECT_EQ(spread.nbytes(), layer.nbytes());
      EXPECT_EQ(run(spread, x, routes, executor).bytes, y.bytes)
          << tokens << " tokens on " << nodes << " nodes";
    }
  }
}

TEST(MoeModes, FollowTheTokensOfAnAverageExpert) {
  using enum Activations;
  Dice dice(2);
  const auto chosen = [&](const Scheme& scheme, const Scheme& down, Activations mode, int tokens) {
    const auto experts = random_experts(dice, scheme, 8, 256, 256, {.down_scheme = down});
    return Moe(experts, {.activations = mode}).launch(tokens, 2).activations;
  };
  EXPECT_EQ(chosen(schemes::kW8a8, schemes::kW8a8, Auto, 16), Wide);
  EXPECT_EQ(chosen(schemes::kW8a8, schemes::kW8a8, Auto, 17), Declared);
  EXPECT_EQ(chosen(schemes::kW8a8, schemes::kInt4, Auto, 17), Declared);
  EXPECT_EQ(chosen(schemes::kW8a8, schemes::kFp8, Auto, 17), Wide);
  EXPECT_EQ(chosen(schemes::kInt4, schemes::kFp8, Declared, 1), Declared);
  EXPECT_EQ(chosen(schemes::kInt4, schemes::kInt4, Declared, 1), Wide);
  EXPECT_EQ(chosen(schemes::kFp8, schemes::kInt4, Int8, 1), Int8);
  EXPECT_EQ(chosen(schemes::kFp8, schemes::kBf16, Int8, 1), Wide);
}

TEST(MoeModes, TheLaunchNamesEachProductOnce) {
  const IsaCap cap("scalar");
  Dice dice(3);
  const auto experts =
      random_experts(dice, schemes::kInt4, 3, 8, 8, {.down_scheme = schemes::kFp8});
  EXPECT_EQ(Moe(experts).launch(1, 1).kernel, "scalar int4 x int16, e4m3 x fp32");
}

TEST(Pack, TakesOneAllocationForAllExperts) {
  Dice dice(4);
  std::vector<size_t> taken;
  const Allocator allocator = [&](size_t bytes, Device device) {
    return allocate(taken.emplace_back(bytes), device);
  };
  const Moe layer(random_experts(dice, schemes::kAwq, 5, 200, 70), {}, {.allocator = allocator});
  EXPECT_EQ(taken, std::vector{layer.nbytes()});
}

}  // namespace
}  // namespace sprat::test
