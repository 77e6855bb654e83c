#pragma once

#include "cpu/kernel_set.h"

namespace sprat::cpu {

/// The best kernels that this CPU has and `SPRAT_ISA` now allows. They live as long as the process.
const KernelSet& choose_kernels();

/// For tests: while `SPRAT_ISA` has the name of `kernels`, they are chosen whatever the CPU has.
/// Null undoes it.
void substitute_kernels(const KernelSet* kernels);

}  // namespace sprat::cpu
