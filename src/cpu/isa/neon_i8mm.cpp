#include "cpu/isa/neon_i8mm.h"

#include "cpu/kernels/instantiate.h"

namespace sprat::cpu {
namespace {
struct Isa : NeonI8mm {};
}  // namespace

void add_neon_i8mm_kernels(KernelSet& set) {
  set.name = Isa::kName;
  add_integer_multiplier<Isa, Code::Int8, Operand::Int8, Int8Bytes<Isa>>(set, Variant::ShortInt8);
}

}  // namespace sprat::cpu
