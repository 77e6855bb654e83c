#pragma once

#include "cpu/kernel_set.h"
#include "cpu/pack.h"
#include "sprat/activations.h"

namespace sprat::cpu {

/// How one call multiplies a packed weight.
struct Method {
  Activations activations = Activations::Wide;  ///< Never `Auto`.
  Operand operand = Operand::F32;
  const KernelSet* kernels = nullptr;
  const Multiplier* multiplier = nullptr;
  InputPlan input;
};

/// What `requested` means for this weight and token count, on any instruction set.
Activations choose_activations(const PackedWeight& weight, Activations requested, int64_t tokens);

/// `activations` comes from `choose_activations`. The result points into `kernels` and `weight`.
Method choose_method(const KernelSet& kernels, const PackedWeight& weight, Activations activations,
                     int64_t tokens, DType dtype);

}  // namespace sprat::cpu
