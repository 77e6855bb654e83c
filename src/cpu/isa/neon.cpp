#include "cpu/isa/neon.h"

#include "cpu/kernels/instantiate.h"

namespace sprat::cpu {
namespace {
struct Isa : Neon {};
}  // namespace

void add_neon_kernels(KernelSet& set) { add_kernels<Isa>(set); }

}  // namespace sprat::cpu
