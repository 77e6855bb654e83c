#include "cpu/isa/avx_vnni.h"

#include "cpu/kernels/instantiate.h"

namespace sprat::cpu {
namespace {
struct Isa : AvxVnni {};
}  // namespace

void add_avx_vnni_kernels(KernelSet& set) { add_integer_kernels<Isa>(set); }

}  // namespace sprat::cpu
