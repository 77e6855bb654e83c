#pragma once

// Runs the kernels of the `amx` path on a CPU without AMX, over a model of its instructions.

#include "cpu/dispatch.h"
#include "sprat/device.h"

namespace sprat::test {

/// `add_amx_kernels`, with the model. It needs AVX-512 with BF16 and VBMI.
void add_modelled_amx_kernels(cpu::KernelSet& set);

/// While it lives, a cap of `amx` that would fall back to those instructions gets the model.
class AmxWhereMissing {
 public:
  explicit AmxWhereMissing([[maybe_unused]] bool wanted) {
#ifdef SPRAT_X86_KERNELS
    if (!wanted || kernel_path(Device::cpu()) != "avx512" ||
        !__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_supports("avx512vbmi")) {
      return;
    }
    static const cpu::KernelSet modelled = [] {
      cpu::KernelSet set = cpu::choose_kernels();
      add_modelled_amx_kernels(set);
      return set;
    }();
    cpu::substitute_kernels(&modelled);
#endif
  }
  AmxWhereMissing(const AmxWhereMissing&) = delete;
  AmxWhereMissing& operator=(const AmxWhereMissing&) = delete;
  ~AmxWhereMissing() { cpu::substitute_kernels(nullptr); }
};

}  // namespace sprat::test
