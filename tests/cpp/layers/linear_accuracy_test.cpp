#include <gtest/gtest.h>

#include "core/text.h"
#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

using Accuracy = OnEachPath;
SPRAT_ON_PATHS(Accuracy, all_paths());

TEST_P(Accuracy, AnySchemeShapeSliceAndModeMatchesTheReference) {
  using enum Activations;
  for (int seed = 0; seed < 1200; ++seed) {
    Dice dice(seed);
    const Scheme scheme = any_scheme(dice);
    const auto rows = dice.pick<int64_t>({dice.roll(1, 70), 64, dice.roll(65, 200)});
    const auto columns = dice.pick<int64_t>({dice.roll(1, 40), 256, dice.roll(41, 700)});
    Weight weight =
        random_weight(dice, scheme, rows, columns, {.input_scales = dice.roll(0, 3) == 0});
    if (dice.flip()) weight = weight.slice(dice.range(rows), dice.range(columns));
    const auto tokens = dice.pick<int64_t>({1, dice.roll(2, 7), dice.roll(8, 70)});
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
      for (const int64_t tokens : {1, 50}) {
        SCOPED_TRACE(text("{}, every {}, {} tokens", to_string(scheme), spacing, tokens));
        const Matrix x = random_input(dice, any_activation_type(dice), tokens, 512,
                                      {.outlier_columns = outliers});
        EXPECT_LT(error_of(plain, x, {.activations = Activations::Wide}), kProductTolerance);
        EXPECT_LT(error_of(zeroed, x, {.activations = Activations::Wide}), kProductTolerance);
      }
    }
  }
}

TEST_P(Accuracy, EveryTokenCountMatchesTheReference) {
  Dice dice(2);
  for (const Scheme& scheme : schemes::kAll) {
    const Weight weight = random_weight(dice, scheme, 130, 288);
    for (const int64_t tokens : {1, 2, 3, 4, 5, 6, 7, 8, 13, 32, 33, 100, 193, 400}) {
      SCOPED_TRACE(text("{}, {} tokens", to_string(scheme), tokens));
      const Matrix x = random_input(dice, DType::BF16, tokens, weight.columns());
      EXPECT_LT(error_of(weight, x), kProductTolerance);
      EXPECT_LT(error_of(weight, x, {.activations = Activations::Int8}), kInt8Tolerance);
    }
  }
}

/// The largest codes times the largest inputs, all of one sign: what would overflow a narrow sum.
TEST_P(Accuracy, ExtremeCodesNeitherSaturateNorWrap) {
  constexpr int64_t kColumns = 1024;
  const InputFormat lowest_code{
      .type = InputFormat::Type::Int8, .scaling = InputFormat::Scaling::Static, .scale = 0x1p-7F};
  Dice dice(5);
  for (const auto& [code, largest] :
       {std::pair{Code::Int4, 15}, {Code::Int8, 255}, {Code::E2M1, 7}}) {
    StoredWeight stored =
        random_stored_weight(dice, {.code = code, .input = lowest_code}, 16, kColumns);
    stored.codes = byte_codes(std::vector<uint8_t>(16 * kColumns, largest), kColumns);
    if (is_integer(code)) stored.zeros = byte_codes(std::vector<uint8_t>(16, 0), 1);
    const Weight weight(stored);
    for (const float input : {-1.9999F, 1.9999F, 1.99999F}) {
      const Matrix x(DType::F32, kColumns, std::vector(8 * kColumns, input));
      for (const Activations mode : {Activations::Wide, Activations::Declared, Activations::Int8}) {
        EXPECT_LT(error_of(weight, x, {.activations = mode}), 1e-4)
            << text("{}, {}, {}", to_string(code), input, to_string(mode));
      }
    }
  }
}

TEST_P(Accuracy, InputsOfAnySizeKeepTheirAccuracy) {
  Dice dice(6);
  for (const Scheme& scheme : schemes::kAll) {
    const Weight weight = random_weight(dice, scheme, 256, 256);
    for (const float size : {0.0F, 1e-30F, 1e-10F, 1e10F, 1e30F}) {
      std::vector<float> values = random_floats(dice, 256);
      for (float& value : values) value *= size;
      const Matrix x(DType::F32, 256, values);
      SCOPED_TRACE(text("{}, {}", to_string(scheme), size));
      EXPECT_LT(error_of(weight, x), kProductTolerance);
      EXPECT_LT(error_of(weight, x, {.activations = Activations::Int8}), kInt8Tolerance);
    }
  }
}

}  // namespace
}  // namespace sprat::test
