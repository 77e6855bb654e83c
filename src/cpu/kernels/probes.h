#pragma once

// Loops that do nothing but read memory or multiply, to measure what the machine can do.

#include "cpu/kernels/products.h"

namespace sprat::cpu {

/// Makes the compiler compute `value`, and forget what it knew of it.
template <class Vector>
SPRAT_INLINE Vector opaque(Vector value) {
  asm volatile("" : "+m"(value));
  return value;
}

/// `KernelSet::read_memory`.
template <class Isa>
void read_memory(const std::byte* memory, size_t bytes) {
  using Words = typename Isa::Words;
  Words seen{};
  for (size_t line = 0; line + kCacheLine <= bytes; line += kCacheLine) {
    prefetch_line(reinterpret_cast<uintptr_t>(memory + line) + kPrefetchDistance);
    for (size_t offset = 0; offset < kCacheLine; offset += sizeof(Words)) {
      seen |= load_unaligned<Words>(memory + line + offset);
    }
  }
  opaque(seen);
}

/// `KernelSet::spin_integers` and `spin_floats`. Each sum is its own weight, so that no product can
/// be hoisted out of the loop.
template <class Isa, Operand kOperand>
int64_t spin(int64_t rounds) {
  using Arithmetic = Products<Isa, kOperand>;
  using Words = typename Isa::Words;
  constexpr int kChains = Isa::kRegisters - 2;
  const Words inputs = opaque(Words{});
  typename Arithmetic::Sums sums[kChains];
#pragma GCC unroll 32
  for (int i = 0; i < kChains; ++i) sums[i] = opaque(Arithmetic::zero());
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 32
    for (int i = 0; i < kChains; ++i) {
      sums[i] = Arithmetic::add(sums[i], reinterpret_cast<Words>(sums[i]), inputs);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kChains; ++i) opaque(sums[i]);
  return rounds * kChains * Isa::kLanes * Arithmetic::kPerLane * 2;
}

}  // namespace sprat::cpu
