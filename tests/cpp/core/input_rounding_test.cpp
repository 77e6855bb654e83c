// Each expected value is worked out on paper from the formulas in docs/numerics.md.

#include "core/input_rounding.h"

#include <gmock/gmock.h>

namespace sprat::core_test {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using Type = InputFormat::Type;
using Scaling = InputFormat::Scaling;
using ScaleType = InputFormat::ScaleType;

std::vector<float> steps_of(Type type, InputGrid grid, std::vector<float> inputs) {
  for (float& input : inputs) input = round_input(type, grid, input);
  return inputs;
}

TEST(InputRounding, MapsTheLargestMagnitudeToTheLargestCode) {
  EXPECT_THAT(input_grid({.type = Type::Int8}, -254, 3), FieldsAre(2, 0));
  EXPECT_THAT(input_grid({.type = Type::E4M3}, -1, 112), FieldsAre(0.25, 0));
  EXPECT_THAT(input_grid({.type = Type::E2M1}, 0, 3), FieldsAre(0.5, 0));
}

TEST(InputRounding, RoundsTiesToEvenAndSaturates) {
  EXPECT_THAT(steps_of(Type::Int8, {2, 0}, {1, 3, 5, -5, 5.5, 999, -999}),
              ElementsAre(0, 2, 2, -2, 3, 127, -128));
  EXPECT_THAT(steps_of(Type::E4M3, {2, 0}, {34, 38, -35, 9999}), ElementsAre(16, 20, -18, 448));
  EXPECT_THAT(steps_of(Type::E2M1, {2, 0}, {0.5, 1.5, 2.5, 7, -10, 99}),
              ElementsAre(0, 1, 1, 4, -4, 6));
}

TEST(InputRounding, TakesAStaticGridAsItIs) {
  const InputFormat format{.type = Type::Int8,
                           .scaling = Scaling::Static,
                           .asymmetric = true,
                           .zero_point = 101,
                           .scale = 0.5};
  const InputGrid grid = input_grid(format, -1000, 1000);
  EXPECT_THAT(grid, FieldsAre(0.5, 101));
  // The zero point is added before rounding, so an odd one moves the ties.
  EXPECT_THAT(steps_of(Type::Int8, grid, {0.25, 1000, -1000}), ElementsAre(1, 26, -229));
}

TEST(InputRounding, SpreadsAnAsymmetricRangeOverAllCodes) {
  const InputGrid grid = input_grid({.type = Type::Int8, .asymmetric = true}, -110, 400);
  EXPECT_THAT(grid, FieldsAre(2, -73));
  EXPECT_THAT(steps_of(Type::Int8, grid, {-110, 0, 400}), ElementsAre(-55, 0, 200));
}

TEST(InputRounding, CapsTheMagnitude) {
  const InputFormat format{.type = Type::E4M3, .max_magnitude = 896};
  EXPECT_EQ(input_grid(format, 0, 5000).scale, 2);
  EXPECT_EQ(input_grid(format, 0, 448).scale, 1);
}

TEST(InputRounding, RoundsAPowerOfTwoScaleUp) {
  const InputFormat format{.type = Type::E4M3, .scale_type = ScaleType::PowerOfTwo};
  EXPECT_EQ(input_grid(format, 0, 448).scale, 1);
  EXPECT_EQ(input_grid(format, 0, 449).scale, 2);
  EXPECT_EQ(input_grid(format, -100, 0).scale, 0.25);
}

TEST(InputRounding, StoresAnNvfp4ScaleAsE4m3) {
  const InputFormat format{.type = Type::E2M1, .scale_type = ScaleType::E4M3, .scale = 0.5};
  EXPECT_EQ(input_grid(format, 0, 57).scale, 10);    // 57 / 3 = 19 ties to 20.
  EXPECT_EQ(input_grid(format, 0, 1e6).scale, 224);  // Saturates at 448.
  const InputGrid flushed = input_grid(format, 0, 1e-4F);
  EXPECT_EQ(flushed.scale, 0);
  EXPECT_EQ(round_input(Type::E2M1, flushed, 1e-4F), 0);
}

TEST(InputRounding, KeepsZerosZero) {
  for (const InputFormat& format : {InputFormat{.type = Type::Int8},
                                    {.type = Type::Int8, .asymmetric = true},
                                    {.type = Type::E4M3, .scale_type = ScaleType::PowerOfTwo},
                                    {.type = Type::E2M1, .scale_type = ScaleType::E4M3}}) {
    const InputGrid grid = input_grid(format, 0, 0);
    EXPECT_EQ(round_input(format.type, grid, 0) * grid.scale, 0) << to_string(format);
  }
}

}  // namespace
}  // namespace sprat::core_test
