#include <gtest/gtest.h>

#include "core/text.h"
#include "support/cpu_layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

using Accuracy = OnEachPath;
SPRAT_ON_EACH_PATH(Accuracy);

/// Rounding bell-shaped inputs to 8 bits, 128 at a time, costs about 7e-3.
constexpr double kInt8Tolerance = 1.2e-2;

TEST_P(Accuracy, AnySchemeShapeSliceAndModeMatchesTheReference) {
  using enum Activations;
  for (int seed = 0; seed < 1200; ++seed) {
    Dice dice(seed);
    const Scheme scheme = any_scheme(dice);
    const int64_t rows = dice.pick<int64_t>({dice.roll(1, 70), 64, dice.roll(65, 200)});
    const int64_t columns = dice.pick<int64_t>({dice.roll(1, 40), 256, dice.roll(41, 700)});
    Weight weight =
        random_weight(dice, scheme, rows, columns, {.input_scales = dice.roll(0, 3) == 0});
    if (dice.flip()) weight = weight.slice(dice.range(rows), dice.range(columns));
    const int64_t tokens = dice.pick<int64_t>({1, dice.roll(2, 7), dice.roll(8, 40)});
    const DType dtype = any_activation_type(dice);
    const Matrix x =
        random_input(dice, dtype, tokens, weight.columns(), {.gap = dice.pick({0, 5})});
    const std::vector<float> bias = random_floats(dice, dice.flip() ? weight.rows() : 0);
    const Activations mode = dice.pick({Auto, Wide, Declared, Declared, Int8});

    // Few outputs, or few inputs, make the error a noisy figure.
    const bool is_small = tokens * weight.rows() < 256 || weight.columns() < 16;
    const double tolerance =
        (mode == Int8 ? kInt8Tolerance : kProductTolerance) * (is_small ? 4 : 1);
    ASSERT_LT(error_of(weight, x, {.activations = mode, .bias = bias}), tolerance)
        << text("seed {}: {} with inputs {}, [{}, {}], {} tokens of {}, {}", seed,
                to_string(scheme), to_string(scheme.input), weight.rows(), weight.columns(), tokens,
                to_string(dtype), to_string(mode));
  }
}

TEST_P(Accuracy, WideInputsSurviveOutliers) {
  Dice dice(1);
  for (const Scheme& scheme : schemes::kAll) {
    for (const int64_t spacing : {512, 128, 8}) {
      const std::vector<int64_t> outliers = spread_columns(dice, 512, spacing);
      const Weight plain = random_weight(dice, scheme, 256, 512);
      const Weight zeroed = random_weight(dice, scheme, 256, 512, {.zeroed_columns = outliers});
      for (const int64_t tokens : {1, 20}) {
        SCOPED_TRACE(text("{}, every {}, {} tokens", to_string(scheme), spacing, tokens));
        const Matrix x = random_input(dice, any_activation_type(dice), tokens, 512,
                                      {.outlier_columns = outliers});
        EXPECT_LT(error_of(plain, x, {.activations = Activations::Wide}), kProductTolerance);
        EXPECT_LT(error_of(zeroed, x, {.activations = Activations::Wide}), kProductTolerance);
      }
    }
  }
}

}  // namespace
}  // namespace sprat::test
