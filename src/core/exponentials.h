#pragma once

// Functions built on e^x, in fp32, to a relative error of about 1e-6. A GPU takes them from its
// library. On a CPU they have no calls and no branches, so loops over them vectorize, and give the
// same bits on every instruction set. A NaN stays NaN.

#include <cmath>

#include "core/small_floats.h"

namespace sprat {

#ifdef __CUDA_ARCH__

SPRAT_INLINE float exponential(float value) { return expf(value); }
SPRAT_INLINE float hyperbolic_tangent(float value) { return tanhf(value); }
SPRAT_INLINE float normal_cdf(float value) { return 0.5F * erfcf(-0.70710678F * value); }

#else

SPRAT_INLINE float polynomial(float /*x*/, float constant) { return constant; }

/// An odd number of coefficients, from the constant term up. Taking two at a time halves the chain
/// of dependent operations, which is what sets the pace.
template <class... Higher>
SPRAT_INLINE float polynomial(float x, float constant, float linear, Higher... higher) {
  return constant + linear * x + x * x * polynomial(x, higher...);
}

/// e^x = 2^power * (1 + excess). The excess is small, and accurate even when it is nearly 0.
struct SplitExponential {
  int power;
  float excess;
};

/// For magnitudes up to 170. A NaN gives a NaN excess.
SPRAT_INLINE SplitExponential split_exponential(float value) {
  constexpr float kRounder = 0x1.8p23F;     // Adding it leaves the nearest integer in the low bits.
  constexpr float kLn2High = 0x1.62E4p-1F;  // Short enough that its multiples are exact.
  constexpr float kLn2Low = 0x1.7F7D1Cp-20F;
  const float shifted = value * 1.44269504F + kRounder;
  const float power = shifted - kRounder;
  const float rest = value - power * kLn2High - power * kLn2Low;
  return {static_cast<int>(bits_as<uint32_t>(shifted) - bits_as<uint32_t>(kRounder)),
          rest * polynomial(rest, 1, 1.F / 2, 1.F / 6, 1.F / 24, 1.F / 120, 1.F / 720, 1.F / 5040)};
}

SPRAT_INLINE float exponential(float value) {
  // Beyond these the result is 0 or infinite anyway. Two factors reach further than one could.
  const float raised = value < -105 ? -105 : value;
  const SplitExponential split = split_exponential(raised > 89 ? 89 : raised);
  const int half = split.power >> 1;
  return (1 + split.excess) * power_of_two(half) * power_of_two(split.power - half);
}

SPRAT_INLINE float hyperbolic_tangent(float value) {
  const float magnitude = fabsf(value);
  const SplitExponential split = split_exponential(-2 * (magnitude > 10 ? 10 : magnitude));
  const float scale = power_of_two(split.power);
  const float less_one = scale * split.excess + (scale - 1);
  return copysignf(less_one / (2 + less_one), value);
}

/// The chance that a standard normal variable is below `value`.
SPRAT_INLINE float normal_cdf(float value) {
  // A least-squares fit of the tail over its Gaussian factor, for magnitudes up to 15.
  const float t = 4 / (4 + fabsf(value));
  const float ratio =
      t * polynomial(t, 0.0997905657F, 0.0986279026F, 0.102998346F, 0.0356964394F, 0.195593685F,
                     -0.197301522F, 0.28906098F, -0.149548963F, 0.0250825286F);
  const float tail = ratio * exponential(-0.5F * value * value);
  return value < 0 ? tail : 1 - tail;
}

#endif

}  // namespace sprat
