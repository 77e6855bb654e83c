#include "cpu/isa/avx2.h"

#include "cpu/kernels/instantiate.h"

namespace sprat::cpu {
namespace {
struct Isa : Avx2 {};
}  // namespace

void add_avx2_kernels(KernelSet& set) { add_kernels<Isa>(set); }

}  // namespace sprat::cpu
