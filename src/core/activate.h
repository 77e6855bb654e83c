#pragma once

// The activation functions, in fp32, for every device. A NaN stays NaN.

#include "core/exponentials.h"
#include "sprat/activation.h"

namespace sprat {

/// Of `slope` times `value`.
SPRAT_INLINE float sigmoid(float value, float slope = 1) {
#ifdef __CUDA_ARCH__
  // Tensor cores wait while a matrix kernel runs this, so subnormals get no special treatment.
  float result = -1.44269504F * slope * value;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
#else
  return 1 / (1 + exponential(-(slope * value)));
#endif
}

/// The smaller of the two, or NaN if `value` is.
SPRAT_INLINE float at_most(float value, float limit) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
#else
  return value > limit ? limit : value;
#endif
}

/// Clamps gate from above and up from both sides. A branch around that would keep loops from
/// vectorizing.
SPRAT_INLINE void clamp_inputs(const Activation& activation, float& gate, float& up) {
  const float limit = activation.limit > 0 ? activation.limit : INFINITY;
  gate = at_most(gate, limit);
  up = -at_most(-at_most(up, limit), limit);
}

constexpr bool is_sigmoid_gate(const Activation& activation) {
  return activation.kind == Activation::Kind::Silu || activation.kind == Activation::Kind::GptOss;
}

/// Either of those two, without a branch.
SPRAT_INLINE float sigmoid_gate(const Activation& activation, float gate, float up) {
  const bool is_silu = activation.kind == Activation::Kind::Silu;
  clamp_inputs(activation, gate, up);
  return gate * sigmoid(gate, is_silu ? 1 : activation.alpha) * (up + (is_silu ? -0.0F : 1.0F));
}

/// `gate` is not read by an ungated activation.
SPRAT_INLINE float activate(const Activation& activation, float gate, float up) {
  if (is_sigmoid_gate(activation)) return sigmoid_gate(activation, gate, up);
  clamp_inputs(activation, gate, up);
  switch (activation.kind) {
    case Activation::Kind::Gelu: return gate * normal_cdf(gate) * up;
    case Activation::Kind::GeluTanh:
      return gate * sigmoid(1.59576912F * (gate + 0.044715F * gate * gate * gate)) * up;
    case Activation::Kind::Relu2: return up < 0 ? 0 : up * up;
    default: {
      const float lambda = activation.linear_beta;
      return activation.beta * hyperbolic_tangent(gate / activation.beta) * sigmoid(gate) *
             (lambda == 0 ? up : lambda * hyperbolic_tangent(up / lambda));
    }
  }
}

}  // namespace sprat
