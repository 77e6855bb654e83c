#pragma once

#include "cpu/kernel_set.h"

namespace sprat::cpu {

/// The best kernels that this CPU has and `SPRAT_ISA` now allows. They live as long as the process.
const KernelSet& choose_kernels();

}  // namespace sprat::cpu
