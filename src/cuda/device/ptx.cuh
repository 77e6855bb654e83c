#pragma once

// Instructions that every supported GPU has, and that cuda::ptx lacks.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <type_traits>

#include "cuda/layout.h"

#define SPRAT_DEVICE __device__ __forceinline__
/// Opens a scope, and predicates the instruction that follows on operand 0.
#define SPRAT_IF "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p "

namespace sprat::cuda {

/// A lane's share of 16 rows by one step.
struct Fragment {
  uint32_t registers[4];
};

/// The type in which tensor cores sum an operand.
template <Operand kOperand>
using Sum = std::conditional_t<kOperand == Operand::Int8, int32_t, float>;

/// Lets the next kernel in the stream start, up to its own `wait_for_previous_kernel`.
SPRAT_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Before this, a block may read packed weights and nothing else, and may write no global memory.
SPRAT_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Each 64 bytes of a kernel's arguments miss the constant cache once. This takes those misses
/// together, and while the previous kernel still runs.
template <class Arguments>
SPRAT_DEVICE void fetch_arguments(const Arguments& arguments) {
  constexpr int kLineWords = 16;
  uint32_t words[sizeof(Arguments) / sizeof(uint32_t)];
  memcpy(words, &arguments, sizeof(words));
  uint32_t mixed = words[std::size(words) - 1];
#pragma unroll
  for (int i = 0; i < std::size(words); i += kLineWords) mixed ^= words[i];
  if (mixed == 0x9E3779B9) __nanosleep(0);
}

SPRAT_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// A barrier among some of a block's warps. Its number is literal, or the compiler would reserve
/// all 16.
template <int kNumber, int kThreads>
SPRAT_DEVICE void sync_threads(bool condition = true) {
  asm volatile(SPRAT_IF "bar.sync %1, %2; }" ::"r"(int{condition}), "n"(kNumber), "n"(kThreads)
               : "memory");
}

/// A predicated store; the compiler would branch around each one and what leads to it.
SPRAT_DEVICE void store_if(bool condition, std::byte* address, uint16_t value) {
  asm volatile(SPRAT_IF "st.global.b16 [%1], %2; }" ::"r"(int{condition}), "l"(address), "h"(value)
               : "memory");
}

SPRAT_DEVICE void store_if(bool condition, std::byte* address, uint32_t value) {
  asm volatile(SPRAT_IF "st.global.b32 [%1], %2; }" ::"r"(int{condition}), "l"(address), "r"(value)
               : "memory");
}

SPRAT_DEVICE void store_if(bool condition, std::byte* address, uint4 value) {
  asm volatile(SPRAT_IF "st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{condition}),
               "l"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

/// Starts copying 16 bytes to shared memory, past L1.
SPRAT_DEVICE void copy_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

SPRAT_DEVICE void copy_async_if(bool condition, uint32_t to, const void* from) {
  asm volatile(SPRAT_IF "cp.async.cg.shared.global [%1], [%2], 16; }" ::"r"(int{condition}),
               "r"(to), "l"(from)
               : "memory");
}

/// Unless `is_inside`, it writes zeros.
SPRAT_DEVICE void copy_async_or_zero_if(bool condition, bool is_inside, uint32_t to,
                                        const void* from) {
  asm volatile("{ .reg .pred outside; setp.eq.b32 outside, %3, 0;" SPRAT_IF
               "cp.async.cg.shared.global [%1], [%2], 16, outside; } }" ::"r"(int{condition}),
               "r"(to), "l"(from), "r"(int{is_inside})
               : "memory");
}

/// The same through L1, where other blocks will look.
SPRAT_DEVICE void copy_input_async(bool condition, bool is_inside, uint32_t to, const void* from) {
  asm volatile(SPRAT_IF "cp.async.ca.shared.global [%1], [%2], 16, %3; }" ::"r"(int{condition}),
               "r"(to), "l"(from), "r"(is_inside ? 16 : 0)
               : "memory");
}

SPRAT_DEVICE void copy_float_async_if(bool condition, float* to, const float* from) {
  asm volatile(SPRAT_IF "cp.async.ca.shared.global [%1], [%2], 4; }" ::"r"(int{condition}),
               "r"(shared_address(to)), "l"(from)
               : "memory");
}

SPRAT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `kPending` of this thread's commits are unfinished.
template <int kPending>
SPRAT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Four 8 by 16-byte matrices; lane 8 * i + r gives the address of row r of matrix i.
SPRAT_DEVICE void load_matrices(uint32_t address, uint32_t* out) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address));
}

/// (value & kMask) ^ kFlip in one instruction; with two constants the compiler would emit two.
template <uint32_t kMask, uint32_t kFlip>
SPRAT_DEVICE uint32_t mask_and_flip(uint32_t value) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(value), "n"(kMask), "n"(kFlip));
  return result;
}

/// Sign-extends bytes `kFirst` and `kFirst + 2` into the two halves of a word.
template <int kFirst>
SPRAT_DEVICE uint32_t extend_bytes(uint32_t word) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "n"(0xA280 + 0x1111 * kFirst));
  return result;
}

/// sums += weights (16 rows by one step) times inputs (one step by 8 tokens).
template <Operand kOperand>
SPRAT_DEVICE void mma(Sum<kOperand> (&sums)[4], const Fragment& weights, const uint32_t* inputs) {
#define SPRAT_MMA(shape_and_types, constraint)                                             \
  asm("mma.sync.aligned." shape_and_types                                                  \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
      : constraint(sums[0]), constraint(sums[1]), constraint(sums[2]), constraint(sums[3]) \
      : "r"(weights.registers[0]), "r"(weights.registers[1]), "r"(weights.registers[2]),   \
        "r"(weights.registers[3]), "r"(inputs[0]), "r"(inputs[1]))
  if constexpr (kOperand == Operand::BF16) {
    SPRAT_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (kOperand == Operand::F16) {
    SPRAT_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    static_assert(kOperand == Operand::Int8, "Ampere has no E4M3 MMA");
    SPRAT_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  }
#undef SPRAT_MMA
}

}  // namespace sprat::cuda
