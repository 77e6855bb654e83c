#pragma once

#include <string>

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

/// From how many tokens `Auto` takes the declared inputs; more than any call has if it never does.
int64_t least_declared_tokens(const PackedWeight& weight);

/// What `requested` means for this weight and token count, on any instruction set.
Activations choose_activations(const PackedWeight& weight, Activations requested, int64_t tokens);

/// `activations` comes from `choose_activations`. The result points into `kernels` and `weight`.
Method choose_method(const KernelSet& kernels, const PackedWeight& weight, Activations activations,
                     int64_t tokens, DType dtype);

/// A method whose records are as large as any other's for this weight.
Method widest_method(const KernelSet& kernels, const PackedWeight& weight);

/// Whether the two always get methods that prepare the same records. Their declared formats count
/// only if `declared`.
bool want_same_input(const PackedWeight& a, const PackedWeight& b, bool declared);

/// "int4 x int16" and so on.
std::string describe_product(const PackedWeight& weight, const Method& method);

}  // namespace sprat::cpu
