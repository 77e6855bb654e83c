#include "cpu/isa/neon_dot.h"

#include "cpu/kernels/instantiate.h"

namespace sprat::cpu {
namespace {
struct Isa : NeonDot {};
struct UnsignedIsa : NeonDotUnsigned {};
}  // namespace

void add_neon_dot_kernels(KernelSet& set) {
  set.name = Isa::kName;
  add_integer_multiplier<Isa, Code::Int4, Operand::Int8, Int4Bytes<Isa>>(set, Variant::ShortInt8);
  add_integer_multiplier<Isa, Code::E2M1, Operand::Int8, E2m1Bytes<Isa>>(set, Variant::ShortInt8);
  add_integer_multiplier<UnsignedIsa, Code::Int8, Operand::Int8, Int8Bytes<UnsignedIsa>>(
      set, Variant::ShortInt8);
  set.spin_integers = spin<Isa, Operand::Int8>;
}

}  // namespace sprat::cpu
