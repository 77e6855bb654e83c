#include "cpu/isa/avx512_bf16.h"

#include "cpu/kernels/instantiate.h"

namespace sprat::cpu {
namespace {
struct Isa : Avx512Bf16 {};
}  // namespace

void add_avx512_bf16_kernels(KernelSet& set) { add_bf16_kernels<Isa>(set); }

}  // namespace sprat::cpu
