#include "cpu/isa/amx.h"

#include "cpu/kernels/instantiate_matrix.h"

namespace sprat::cpu {
namespace {
struct Isa : Amx {};
}  // namespace

void add_amx_kernels(KernelSet& set) { add_matrix_kernels<Isa>(set); }

}  // namespace sprat::cpu
