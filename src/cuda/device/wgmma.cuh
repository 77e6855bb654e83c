#pragma once

// Hopper's warpgroup MMA, with the weights in registers and the inputs in shared memory.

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
template <class T, int kCount>
SPRAT_DEVICE void pin(T (&registers)[kCount]) {
#pragma unroll
  for (T& value : registers) {
    if constexpr (std::is_same_v<T, float>) {
      asm volatile("" : "+f"(value)::"memory");
    } else {
      asm volatile("" : "+r"(value)::"memory");
    }
  }
}

/// Sets the registers per thread of this warpgroup.
template <int kRegisters>
SPRAT_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
SPRAT_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Makes two warpgroups take turns at the tensor cores, so that one multiplies while the other
/// decodes. It does nothing unless `kIsEnabled`.
template <bool kIsEnabled>
class Turns {
 public:
  /// `group` is 0 or 1.
  SPRAT_DEVICE explicit Turns(int group) : is_first_(group == 0) {
    if (!is_first_) end();
  }

  // Barrier numbers are literal, or the compiler would reserve all 16.
  SPRAT_DEVICE void begin() const {
    if (!kIsEnabled) return;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.sync 1, 256; @!p bar.sync 2, 256; }" ::"r"(
            static_cast<int>(is_first_))
        : "memory");
  }

  SPRAT_DEVICE void end() const {
    if (!kIsEnabled) return;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.arrive 2, 256; @!p bar.arrive 1, 256; }" ::
            "r"(static_cast<int>(is_first_))
        : "memory");
  }

 private:
  bool is_first_;
};

SPRAT_DEVICE void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/// Describes rows of 128 bytes with the 128-byte swizzle. Adding n moves it on by 16n bytes.
SPRAT_DEVICE uint64_t input_descriptor(uint32_t address) {
  constexpr uint64_t kEightRows = 1024 / 16;
  constexpr uint64_t kSwizzle128 = 1;
  return (address & 0x3FFFF) >> 4 | uint64_t{1} << 16 | kEightRows << 32 | kSwizzle128 << 62;
}

// An asm statement takes only literal text, so the operand lists are spelled out by macros.
// clang-format off
#define SPRAT_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SPRAT_NAMES_32 SPRAT_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SPRAT_NAMES_64 SPRAT_NAMES_32 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SPRAT_NAMES_128 SPRAT_NAMES_64 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SPRAT_SUMS_4(c, i) c(sums[i]), c(sums[(i) + 1]), c(sums[(i) + 2]), c(sums[(i) + 3])
#define SPRAT_SUMS_16(c, i) \
  SPRAT_SUMS_4(c, i), SPRAT_SUMS_4(c, (i) + 4), SPRAT_SUMS_4(c, (i) + 8), SPRAT_SUMS_4(c, (i) + 12)
#define SPRAT_SUMS_32(c, i) SPRAT_SUMS_16(c, i), SPRAT_SUMS_16(c, (i) + 16)
#define SPRAT_SUMS_64(c, i) SPRAT_SUMS_32(c, i), SPRAT_SUMS_32(c, (i) + 32)
#define SPRAT_SUMS_128(c, i) SPRAT_SUMS_64(c, i), SPRAT_SUMS_64(c, (i) + 64)

#define SPRAT_WGMMA_AS(types, constraint, options, tokens, count, operands, flag)          \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " flag ", 0;"                         \
               "wgmma.mma_async.sync.aligned.m64n" #tokens types                           \
               " {" SPRAT_NAMES_##count "}, " operands ", keep" options "; }"              \
               : SPRAT_SUMS_##count(constraint, 0)                                         \
               : "r"(weights.registers[0]), "r"(weights.registers[1]),                     \
                 "r"(weights.registers[2]), "r"(weights.registers[3]), "l"(inputs),        \
                 "r"(static_cast<int>(accumulates)))
#define SPRAT_WGMMA(tokens, ...)                                                           \
  if constexpr (kCount * 2 != (tokens)) {                                                  \
  } else if constexpr (kOperand == Operand::BF16) {                                        \
    SPRAT_WGMMA_AS("k16.f32.bf16.bf16", "+f", ", 1, 1, 0", tokens, __VA_ARGS__);           \
  } else if constexpr (kOperand == Operand::F16) {                                         \
    SPRAT_WGMMA_AS("k16.f32.f16.f16", "+f", ", 1, 1, 0", tokens, __VA_ARGS__);             \
  } else if constexpr (kOperand == Operand::E4M3) {                                        \
    SPRAT_WGMMA_AS("k32.f32.e4m3.e4m3", "+f", ", 1, 1", tokens, __VA_ARGS__);              \
  } else {                                                                                 \
    SPRAT_WGMMA_AS("k32.s32.s8.s8", "+r", "", tokens, __VA_ARGS__);                        \
  }

/// Starts sums = weights (64 rows by one step) times inputs (one step by 2 * kCount tokens), plus
/// the old sums if `accumulates`.
template <Operand kOperand, int kCount>
SPRAT_DEVICE void wgmma(Sum<kOperand> (&sums)[kCount], const Fragment& weights, uint64_t inputs,
                        bool accumulates) {
  static_assert(kCount == 16 || kCount == 32 || kCount == 64 || kCount == 128);
  SPRAT_WGMMA(32, 16, "{%16,%17,%18,%19}, %20", "%21")
  SPRAT_WGMMA(64, 32, "{%32,%33,%34,%35}, %36", "%37")
  SPRAT_WGMMA(128, 64, "{%64,%65,%66,%67}, %68", "%69")
  SPRAT_WGMMA(256, 128, "{%128,%129,%130,%131}, %132", "%133")
}
// clang-format on

}  // namespace sprat::cuda
