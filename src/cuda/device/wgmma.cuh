#pragma once

// Hopper's warpgroup MMA. Its rows come from registers or shared memory, and its columns from
// shared memory.

#include "cuda/device/ptx.cuh"

namespace sprat::cuda {

/// Orders earlier writes of registers before the next wgmma.
SPRAT_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

SPRAT_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
SPRAT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Stops the compiler from moving uses of these registers across a fence or a wait.
template <int kCount, class T>
SPRAT_DEVICE void pin(T* registers) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      asm volatile("" : "+f"(registers[i])::"memory");
    } else {
      asm volatile("" : "+r"(registers[i])::"memory");
    }
  }
}

SPRAT_DEVICE void pin(Fragment& fragment) { pin<4>(fragment.registers); }

/// Sets the registers per thread of this warpgroup.
template <int kRegisters>
SPRAT_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
SPRAT_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// A value that all lanes have, in a form that the compiler knows to be the same for all.
SPRAT_DEVICE int uniform(int value) { return __shfl_sync(~0U, value, 0); }

/// The same value, which the compiler must keep in a register and cannot work out anew in a loop.
SPRAT_DEVICE int kept(int value) { return __shfl_xor_sync(~0U, value, 0); }

/// True in one lane of the warp.
SPRAT_DEVICE bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

SPRAT_DEVICE void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/// Describes a matrix in shared memory to the tensor cores.
class Descriptor {
 public:
  /// Rows of 128 bytes, with the 128-byte swizzle.
  static SPRAT_DEVICE Descriptor of_inputs(const void* address) {
    constexpr uint32_t kSwizzle128 = 1U << 30;
    return {shared_address(address) / 16 % kAddresses + (1 << 16), kEightRows | kSwizzle128};
  }

  /// 8-bit codes as layout.h has them, where a step of eight rows is 128 bytes.
  static SPRAT_DEVICE Descriptor of_codes(const void* address) {
    return {shared_address(address) / 16 % kAddresses + (128 / 16 << 16), kEightRows};
  }

  SPRAT_DEVICE Descriptor operator+(int bytes) const {
    Descriptor moved = *this;
    moved.bits_ += bytes / 16;
    return moved;
  }
  SPRAT_DEVICE uint64_t bits() const { return bits_; }

 private:
  static constexpr uint32_t kAddresses = 1 << 14;
  static constexpr uint32_t kEightRows = 1024 / 16;

  /// Joined out of the compiler's sight: it would move the halves one by one for each MMA.
  SPRAT_DEVICE Descriptor(uint32_t low, uint32_t high) {
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits_) : "r"(low), "r"(high));
  }

  uint64_t bits_;
};

// An asm statement takes only literal text, so the operand lists are spelled out by macros.
// clang-format off
#define SPRAT_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SPRAT_NAMES_16 SPRAT_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SPRAT_NAMES_24 SPRAT_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SPRAT_NAMES_32 SPRAT_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SPRAT_NAMES_36 SPRAT_NAMES_32 ",%32,%33,%34,%35"
#define SPRAT_NAMES_40 SPRAT_NAMES_36 ",%36,%37,%38,%39"
#define SPRAT_NAMES_48 SPRAT_NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SPRAT_NAMES_56 SPRAT_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SPRAT_NAMES_64 SPRAT_NAMES_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define SPRAT_NAMES_72 SPRAT_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define SPRAT_NAMES_80 SPRAT_NAMES_72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define SPRAT_NAMES_96 SPRAT_NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define SPRAT_NAMES_112 SPRAT_NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define SPRAT_NAMES_128 SPRAT_NAMES_112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SPRAT_FOUR(c, i) c(sums[i]), c(sums[(i) + 1]), c(sums[(i) + 2]), c(sums[(i) + 3])
#define SPRAT_EIGHT(c, i) SPRAT_FOUR(c, i), SPRAT_FOUR(c, (i) + 4)
#define SPRAT_SUMS_8(c) SPRAT_EIGHT(c, 0)
#define SPRAT_SUMS_16(c) SPRAT_SUMS_8(c), SPRAT_EIGHT(c, 8)
#define SPRAT_SUMS_24(c) SPRAT_SUMS_16(c), SPRAT_EIGHT(c, 16)
#define SPRAT_SUMS_32(c) SPRAT_SUMS_24(c), SPRAT_EIGHT(c, 24)
#define SPRAT_SUMS_36(c) SPRAT_SUMS_32(c), SPRAT_FOUR(c, 32)
#define SPRAT_SUMS_40(c) SPRAT_SUMS_36(c), SPRAT_FOUR(c, 36)
#define SPRAT_SUMS_48(c) SPRAT_SUMS_40(c), SPRAT_EIGHT(c, 40)
#define SPRAT_SUMS_56(c) SPRAT_SUMS_48(c), SPRAT_EIGHT(c, 48)
#define SPRAT_SUMS_64(c) SPRAT_SUMS_56(c), SPRAT_EIGHT(c, 56)
#define SPRAT_SUMS_72(c) SPRAT_SUMS_64(c), SPRAT_EIGHT(c, 64)
#define SPRAT_SUMS_80(c) SPRAT_SUMS_72(c), SPRAT_EIGHT(c, 72)
#define SPRAT_SUMS_96(c) SPRAT_SUMS_80(c), SPRAT_EIGHT(c, 80), SPRAT_EIGHT(c, 88)
#define SPRAT_SUMS_112(c) SPRAT_SUMS_96(c), SPRAT_EIGHT(c, 96), SPRAT_EIGHT(c, 104)
#define SPRAT_SUMS_128(c) SPRAT_SUMS_112(c), SPRAT_EIGHT(c, 112), SPRAT_EIGHT(c, 120)

#define SPRAT_WGMMA_AS(columns, count, types, constraint, operands, ...)                          \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #count ", 0;"                                   \
               "wgmma.mma_async.sync.aligned.m64n" #columns types                                 \
               " {" SPRAT_NAMES_##count "}, " operands "; }"                                      \
               : SPRAT_SUMS_##count(constraint)                                                   \
               : "r"(static_cast<int>(accumulates)), "l"(right.bits()), __VA_ARGS__)
#define SPRAT_FRAGMENT                                                                            \
  "r"(left.registers[0]), "r"(left.registers[1]), "r"(left.registers[2]), "r"(left.registers[3])
// The arguments after `columns` number the operands that follow the sums.
#define SPRAT_WGMMA(columns, count, b, a0, a1, a2, a3)                                            \
  if constexpr (kColumns != (columns)) {                                                          \
  } else if constexpr (kIsShared && kOperand == Operand::Int8) {                                  \
    SPRAT_WGMMA_AS(columns, count, "k32.s32.s8.s8", "+r", "%" #a0 ", %" #b ", p",                 \
                   "l"(left.bits()));                                                             \
  } else if constexpr (kIsShared) {                                                               \
    SPRAT_WGMMA_AS(columns, count, "k32.f32.e4m3.e4m3", "+f", "%" #a0 ", %" #b ", p, 1, 1",       \
                   "l"(left.bits()));                                                             \
  } else if constexpr (kOperand == Operand::E4M3) {                                               \
    SPRAT_WGMMA_AS(columns, count, "k32.f32.e4m3.e4m3", "+f",                                     \
                   "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b ", p, 1, 1", SPRAT_FRAGMENT);    \
  } else if constexpr (kOperand == Operand::BF16) {                                               \
    SPRAT_WGMMA_AS(columns, count, "k16.f32.bf16.bf16", "+f",                                     \
                   "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b ", p, 1, 1, 0", SPRAT_FRAGMENT); \
  } else {                                                                                        \
    SPRAT_WGMMA_AS(columns, count, "k16.f32.f16.f16", "+f",                                       \
                   "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b ", p, 1, 1, 0", SPRAT_FRAGMENT); \
  }

/// Starts sums = left (64 rows by one step) times right (one step by `kColumns`), plus the old sums
/// if `accumulates`. `left` is a fragment, or for 8-bit operands a descriptor.
template <Operand kOperand, int kColumns, class Left>
SPRAT_DEVICE void wgmma(Sum<kOperand>* sums, const Left& left, Descriptor right, bool accumulates) {
  constexpr bool kIsShared = std::is_same_v<Left, Descriptor>;
  static_assert(kColumns == 72 || kColumns % (kColumns <= 160 ? 16 : 32) == 0);
  SPRAT_WGMMA(16, 8, 9, 10, 11, 12, 13)
  SPRAT_WGMMA(32, 16, 17, 18, 19, 20, 21)
  SPRAT_WGMMA(48, 24, 25, 26, 27, 28, 29)
  SPRAT_WGMMA(64, 32, 33, 34, 35, 36, 37)
  SPRAT_WGMMA(72, 36, 37, 38, 39, 40, 41)
  SPRAT_WGMMA(80, 40, 41, 42, 43, 44, 45)
  SPRAT_WGMMA(96, 48, 49, 50, 51, 52, 53)
  SPRAT_WGMMA(112, 56, 57, 58, 59, 60, 61)
  SPRAT_WGMMA(128, 64, 65, 66, 67, 68, 69)
  SPRAT_WGMMA(144, 72, 73, 74, 75, 76, 77)
  SPRAT_WGMMA(160, 80, 81, 82, 83, 84, 85)
  SPRAT_WGMMA(192, 96, 97, 98, 99, 100, 101)
  SPRAT_WGMMA(224, 112, 113, 114, 115, 116, 117)
  SPRAT_WGMMA(256, 128, 129, 130, 131, 132, 133)
}
// clang-format on

}  // namespace sprat::cuda
