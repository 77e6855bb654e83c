#include "cpu/isa/scalar.h"

#include "cpu/kernels/instantiate.h"

namespace sprat::cpu {
namespace {
struct Isa : Scalar {};
}  // namespace

void add_scalar_kernels(KernelSet& set) { add_kernels<Isa>(set); }

}  // namespace sprat::cpu
