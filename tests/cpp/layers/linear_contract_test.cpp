// The execution contract: repeatable bits, independent tokens, and no memory but the caller's.

#include <gtest/gtest.h>

#include <thread>

#include "core/text.h"
#include "layers/allocations.h"
#include "support/layers.h"
#include "support/pretend_threads.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

using Contract = OnEachPath;
SPRAT_ON_PATHS(Contract, all_paths());

constexpr Activations kModes[] = {Activations::Auto, Activations::Wide, Activations::Declared,
                                  Activations::Int8};

TEST_P(Contract, ANonFiniteInputSpoilsAllOfItsTokenAndNoOther) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (int seed = 0; seed < 400; ++seed) {
    Dice dice(seed);
    const int64_t rows = dice.roll(1, 70);
    const Weight weight = random_weight(dice, any_scheme(dice), rows, dice.roll(1, 300));
    const Linear layer = layer_of(weight, {.activations = kModes[seed % 4]});
    const int64_t tokens = dice.pick({1, 3, 9, 50});
    Matrix x = random_input(dice, any_activation_type(dice), tokens, weight.columns());
    const std::vector<float> clean = run(layer, x).values();
    const int64_t token = dice.roll(0, tokens - 1);
    x.set(token, dice.roll(0, x.columns - 1), dice.pick({kInfinity, -kInfinity, NAN, -NAN}));
    const std::vector<float> spoiled = run(layer, x).values();
    for (int64_t at = 0; at < std::ssize(clean); ++at) {
      ASSERT_TRUE(at / rows == token ? !std::isfinite(spoiled[at]) : spoiled[at] == clean[at])
          << "seed " << seed;
    }
  }
}

TEST_P(Contract, AForwardNeverAllocates) {
  Dice dice(2);
  for (const Scheme& scheme : schemes::kAll) {
    const Weight weight = random_weight(dice, scheme, 256, 512, {.input_scales = true});
    for (const Activations mode : kModes) {
      const int64_t at_start = allocations;
      const Linear layer = layer_of(weight, {.activations = mode});
      ASSERT_GT(allocations, at_start) << "allocations are not being counted";
      const Matrix x = random_input(dice, DType::BF16, dice.pick({1, 50}), 512);
      const auto forward = [&](const auto& input, const auto& output, auto workspace) {
        const int64_t before = allocations;
        layer.forward(input, output, {workspace});
        EXPECT_EQ(allocations, before) << to_string(scheme);
      };
      run_guarded(device(), x, 256, layer.workspace_bytes(x.rows), forward);
    }
  }
}

TEST_P(Contract, TheWorkspaceForSomeTokensServesFewer) {
  Dice dice(3);
  for (int round = 0; round < 200; ++round) {
    const Linear layer = layer_of(random_weight(dice, any_scheme(dice), 1, dice.roll(1, 600)),
                                  {.activations = kModes[round % 4]});
    size_t needed = 0;
    for (int64_t tokens = 1; tokens < 70; ++tokens) {
      for (const DType dtype : {DType::F32, DType::F16, DType::BF16}) {
        needed =
            std::max(needed, layer.workspace_bytes({nullptr, dtype, tokens, layer.in_features()}));
      }
      ASSERT_GE(layer.workspace_bytes(tokens), needed) << "round " << round;
    }
  }
}

TEST_P(Contract, SeveralThreadsMayRunOneLayer) {
  Dice dice(4);
  const Linear layer = layer_of(random_weight(dice, schemes::kActOrder, 256, 512));
  const Matrix inputs[] = {random_input(dice, DType::F16, 40, 512),
                           random_input(dice, DType::F32, 3, 512)};
  std::vector<std::jthread> threads;
  for (const Matrix& x : inputs) {
    threads.emplace_back([&layer, &x, expected = run(layer, x)] {
      PretendThreads alone(1);
      for (int call = 0; call < 20; ++call) EXPECT_EQ(run(layer, x, alone).bytes, expected.bytes);
    });
  }
}

TEST_P(Contract, BitsDoNotDependOnTheThreadCount) {
  Dice dice(1);
  for (const Scheme& scheme : schemes::kAll) {
    const Weight weight = random_weight(dice, scheme, 150, 520);
    for (const Activations mode : kModes) {
      const std::vector<int64_t> outliers = spread_columns(dice, 520, 250);
      const Matrix x = random_input(dice, any_activation_type(dice), dice.pick({1, 7, 13, 61}), 520,
                                    {.outlier_columns = outliers, .outlier_factor = 200});
      const Matrix expected = run(layer_of(weight, {.activations = mode}), x);
      for (const int threads : {1, 3, 64}) {
        PretendThreads executor(threads);
        const Linear layer(weight, {.device = device(), .activations = mode},
                           {.executor = &executor});
        EXPECT_EQ(run(layer, x, executor).bytes, expected.bytes)
            << text("{}, {}, {} threads", to_string(scheme), to_string(mode), threads);
      }
    }
  }
}

}  // namespace
}  // namespace sprat::test
