#pragma once

#include "core/activate.h"
#include "cpu/kernel_set.h"

namespace sprat::cpu {

/// With the kind a constant, the loop has no branch and vectorizes.
template <class Isa, Activation::Kind kKind>
void activate_as(Activation activation, const float* __restrict gates, int64_t columns,
                 float* __restrict ups) {
  activation.kind = kKind;
  for (int64_t k = 0; k < columns; ++k) {
    ups[k] = activate(activation, kKind == Activation::Kind::Relu2 ? 0 : gates[k], ups[k]);
  }
}

/// `KernelSet::activate_row`.
template <class Isa>
void activate_row(const Activation& activation, const float* gates, int64_t columns, float* ups) {
  using enum Activation::Kind;
  switch (activation.kind) {
    case Silu: return activate_as<Isa, Silu>(activation, gates, columns, ups);
    case Gelu: return activate_as<Isa, Gelu>(activation, gates, columns, ups);
    case GeluTanh: return activate_as<Isa, GeluTanh>(activation, gates, columns, ups);
    case GptOss: return activate_as<Isa, GptOss>(activation, gates, columns, ups);
    case Relu2: return activate_as<Isa, Relu2>(activation, gates, columns, ups);
    case Situ: return activate_as<Isa, Situ>(activation, gates, columns, ups);
  }
}

}  // namespace sprat::cpu
