// What the CPU's activations use in place of the C library, against that library in fp64.

#include "core/exponentials.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numbers>

namespace sprat::test {
namespace {

/// The largest relative error over floats of both signs, from tiny ones up to `largest`.
template <class Function, class Exact>
double worst_error(Function function, Exact exact, float largest) {
  double worst = 0;
  for (auto bits = bits_as<uint32_t>(1e-30F); bits <= bits_as<uint32_t>(largest); bits += 1009) {
    for (const float x : {bits_as<float>(bits), -bits_as<float>(bits)}) {
      const double error = std::abs(function(x) / exact(x) - 1);
      if (std::isnan(error) || error > worst) worst = error;
    }
  }
  return worst;
}

TEST(Exponentials, AreAccurateNearZeroAndInTheTails) {
  EXPECT_LT(
      worst_error([](float x) { return exponential(x); }, [](double x) { return std::exp(x); }, 87),
      2e-7);
  EXPECT_LT(worst_error([](float x) { return hyperbolic_tangent(x); },
                        [](double x) { return std::tanh(x); }, 3e38F),
            4e-7);
  const auto cdf = [](float x) { return normal_cdf(x); };
  const auto exact_cdf = [](double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; };
  EXPECT_LT(worst_error(cdf, exact_cdf, 5), 1e-6);
  EXPECT_LT(worst_error(cdf, exact_cdf, 12), 5e-6);  // The rounding of the square is magnified.
}

TEST(Exponentials, ReachTheirLimitsAndKeepNan) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const float huge : {104.0F, 200.0F, 1e10F, 3e38F, kInfinity}) {
    SCOPED_TRACE(huge);
    EXPECT_EQ(exponential(huge), kInfinity);
    EXPECT_EQ(exponential(-huge), 0);
    EXPECT_EQ(hyperbolic_tangent(huge), 1);
    EXPECT_EQ(hyperbolic_tangent(-huge), -1);
    EXPECT_EQ(normal_cdf(huge), 1);
    EXPECT_EQ(normal_cdf(-huge), 0);
  }
  for (const uint32_t bits : {0x7FC00000U, 0xFFC00000U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(exponential(bits_as<float>(bits))));
    EXPECT_TRUE(std::isnan(hyperbolic_tangent(bits_as<float>(bits))));
    EXPECT_TRUE(std::isnan(normal_cdf(bits_as<float>(bits))));
  }
}

}  // namespace
}  // namespace sprat::test
