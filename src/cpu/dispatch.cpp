#include "cpu/dispatch.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "core/text.h"

namespace sprat::cpu {
namespace {

/// The values of `SPRAT_ISA`. Each allows itself and those before it.
constexpr std::array<std::string_view, 5> kCaps = {"scalar", "neon", "avx2", "avx512", "amx"};

size_t rank_of(std::string_view name) { return std::ranges::find(kCaps, name) - kCaps.begin(); }

#ifdef SPRAT_X86_KERNELS
/// Half of the vector units of AMD's cores cannot multiply, so they unpack 4-bit integers for free.
void decode_int4_in_registers(KernelSet& set) {
  constexpr int kExpandFrom = 129;
  for (const Operand operand : {Operand::Int8, Operand::Int16}) {
    set.multipliers[static_cast<int>(Code::Int4)][static_cast<int>(operand)].expand_from =
        kExpandFrom;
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
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512vnni")) {
    return sets;
  }
  add_avx512_kernels(sets.emplace_back());
  if (__builtin_cpu_is("amd")) decode_int4_in_registers(sets.back());
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")) {
    add_avx512_bf16_kernels(sets.back());
  }
#endif
  return sets;
}

}  // namespace

const KernelSet& choose_kernels() {
  static const std::vector<KernelSet> sets = supported_kernels();
  const char* cap = std::getenv("SPRAT_ISA");
  if (cap == nullptr || *cap == '\0') return sets.back();
  if (rank_of(cap) == kCaps.size()) {
    fail("SPRAT_ISA is '{}', needed scalar, avx2, avx512, amx or neon", cap);
  }
  const KernelSet* best = &sets.front();
  for (const KernelSet& set : sets) {
    if (rank_of(set.name) <= rank_of(cap)) best = &set;
  }
  return *best;
}

}  // namespace sprat::cpu
