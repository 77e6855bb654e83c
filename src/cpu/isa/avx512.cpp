#include "cpu/isa/avx512.h"

#include "cpu/kernels/instantiate.h"

namespace sprat::cpu {
namespace {
struct Isa : Avx512 {};
}  // namespace

void add_avx512_kernels(KernelSet& set) { add_kernels<Isa>(set); }

}  // namespace sprat::cpu
