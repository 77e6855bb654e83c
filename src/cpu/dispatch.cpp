#include "cpu/dispatch.h"

#ifdef SPRAT_X86_KERNELS
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif
#endif
#ifdef SPRAT_ARM_KERNELS
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "core/text.h"

namespace sprat::cpu {
namespace {

/// The values of `SPRAT_ISA`. Each allows itself and those before it.
constexpr std::array<std::string_view, 8> kCaps = {"scalar", "neon",     "neon_dot", "neon_i8mm",
                                                   "avx2",   "avx_vnni", "avx512",   "amx"};

size_t rank_of(std::string_view name) { return std::ranges::find(kCaps, name) - kCaps.begin(); }

#ifdef SPRAT_X86_KERNELS
/// Leaf 7 of CPUID, which every CPU with AVX2 has. Not all compilers know these features by name.
struct ExtendedFeatures {
  explicit ExtendedFeatures(unsigned subleaf) { __cpuid_count(7, subleaf, eax, ebx, ecx, edx); }
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

bool has_avx_vnni() {
  const bool has_subleaf = ExtendedFeatures(0).eax >= 1;
  return has_subleaf && (ExtendedFeatures(1).eax >> 4 & 1) != 0;
}

bool has_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  return (ExtendedFeatures(0).edx & kBf16TileAndInt8) == kBf16TileAndInt8;
}

/// Half of the vector units of AMD's cores cannot multiply, so they unpack 4-bit integers for free.
void decode_int4_in_registers(KernelSet& set) {
  for (const Operand operand : {Operand::Int8, Operand::Int16}) {
    set.multipliers[static_cast<int>(Code::Int4)][static_cast<int>(operand)].expand = nullptr;
  }
}

/// Intel's vector units take four times as long for a bf16 product as for an int16 one.
void charge_for_bf16(KernelSet& set) {
  for (auto& multipliers : set.multipliers) {
    multipliers[static_cast<int>(Operand::BF16)].cost.product *= 4;
  }
}
#endif

/// From slowest to fastest.
std::vector<KernelSet> supported_kernels() {
  std::vector<KernelSet> sets;
  add_scalar_kernels(sets.emplace_back());
#ifdef SPRAT_X86_KERNELS
  // Every CPU with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  add_avx2_kernels(sets.emplace_back());
  if (has_avx_vnni()) add_avx_vnni_kernels(sets.emplace_back(sets.back()));
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512vnni")) {
    return sets;
  }
  add_avx512_kernels(sets.emplace_back());
  if (__builtin_cpu_is("amd")) decode_int4_in_registers(sets.back());
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")) {
    add_avx512_bf16_kernels(sets.back());
    if (__builtin_cpu_is("intel")) charge_for_bf16(sets.back());
    if (has_amx()) add_amx_kernels(sets.emplace_back(sets.back()));
  }
#endif
#ifdef SPRAT_ARM_KERNELS
  add_neon_kernels(sets.emplace_back());
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) == 0) return sets;
  add_neon_dot_kernels(sets.emplace_back(sets.back()));
  if ((getauxval(AT_HWCAP2) & HWCAP2_I8MM) == 0) return sets;
  add_neon_i8mm_kernels(sets.emplace_back(sets.back()));
#endif
  return sets;
}

/// Linux grants AMX to a whole process. It refuses before version 5.16, in some sandboxes, and
/// while a thread has a signal stack too small for the registers.
bool may_use_amx() {
#if defined(SPRAT_X86_KERNELS) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
#else
  return false;
#endif
}

std::atomic<const KernelSet*> substitute = nullptr;

}  // namespace

const KernelSet& choose_kernels() {
  static const std::vector<KernelSet> sets = supported_kernels();
  const char* variable = std::getenv("SPRAT_ISA");
  const std::string_view cap = variable == nullptr || *variable == '\0' ? kCaps.back() : variable;
  if (rank_of(cap) == kCaps.size()) {
    fail(
        "SPRAT_ISA is '{}', needed scalar, avx2, avx_vnni, avx512, amx, neon, neon_dot or "
        "neon_i8mm",
        cap);
  }
  if (const KernelSet* set = substitute; set != nullptr && set->name == cap) return *set;
  // AMX enlarges every signal frame, so a process under a lower cap never asks for it.
  const KernelSet* best = &sets.front();
  for (const KernelSet& set : sets) {
    if (rank_of(set.name) <= rank_of(cap) && (set.name != kCaps.back() || may_use_amx()))
      best = &set;
  }
  return *best;
}

void substitute_kernels(const KernelSet* kernels) { substitute = kernels; }

}  // namespace sprat::cpu
