#pragma once

// The activation functions, in fp32, for every device. A NaN stays NaN.

#include "core/exponentials.h"
#include "sprat/activation.h"

namespace sprat {

SPRAT_INLINE float sigmoid(float value) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-value));  // Tensor cores wait while a matrix kernel runs this.
#else
  return 1 / (1 + exponential(-value));
#endif
}

/// `gate` is not read by an ungated activation.
SPRAT_INLINE float activate(const Activation& activation, float gate, float up) {
  // A branch around the clamps would keep loops from vectorizing.
  const float limit = activation.limit > 0 ? activation.limit : INFINITY;
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up;
  up = up < -limit ? -limit : up;
  switch (activation.kind) {
    case Activation::Kind::Silu: return gate * sigmoid(gate) * up;
    case Activation::Kind::Gelu: return gate * normal_cdf(gate) * up;
    case Activation::Kind::GeluTanh:
      return gate * sigmoid(1.59576912F * (gate + 0.044715F * gate * gate * gate)) * up;
    case Activation::Kind::GptOss: return gate * sigmoid(activation.alpha * gate) * (up + 1);
    case Activation::Kind::Relu2: return up < 0 ? 0 : up * up;
    default: {
      const float lambda = activation.linear_beta;
      return activation.beta * hyperbolic_tangent(gate / activation.beta) * sigmoid(gate) *
             (lambda == 0 ? up : lambda * hyperbolic_tangent(up / lambda));
    }
  }
}

}  // namespace sprat
