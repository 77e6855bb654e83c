#pragma once

// AMX: eight matrix registers, each of up to 16 rows of 64 bytes. The compiler knows nothing of
// them, and g++'s intrinsics do not say which memory they touch, so these are assembly.

#include "cpu/isa/avx512_bf16.h"

namespace sprat::cpu {

struct Amx : Avx512Bf16 {
  static constexpr const char* kName = "amx";
  static constexpr int kMatrixRows = 16;
  static constexpr int kMatrixRowBytes = 64;

  /// The shape of each register, as the CPU reads it.
  struct alignas(64) Shapes {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };

  /// Comes before any other matrix instruction, since other libraries set shapes of their own.
  SPRAT_INLINE static void shape_matrices(const Shapes& shapes) {
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  /// Spares the system 8 KB of state at each switch of threads.
  SPRAT_INLINE static void release_matrices() { asm volatile("tilerelease"); }

  template <int kMatrix>
  SPRAT_INLINE static void zero_matrix() {
    asm volatile("tilezero %%tmm%c0" ::"n"(kMatrix));
  }

  template <int kMatrix>
  SPRAT_INLINE static void load_matrix(const void* source, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(source), "r"(stride), "n"(kMatrix)
                 : "memory");
  }
  /// Loads what should not push other lines out of the first-level cache.
  template <int kMatrix>
  SPRAT_INLINE static void stream_matrix(const void* source, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(source), "r"(stride), "n"(kMatrix)
                 : "memory");
  }

  template <int kMatrix>
  SPRAT_INLINE static void store_matrix(void* out, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(out), "r"(stride), "n"(kMatrix) : "memory");
  }

  // Row t of the sums gains `dot_bytes` or `dot_bf16` of each row k of the weights with word k of
  // row t of the inputs.

  template <int kSums, int kWeights, int kInputs>
  SPRAT_INLINE static void multiply_bytes() {
    asm volatile("tdpbsud %%tmm%c1, %%tmm%c2, %%tmm%c0" ::"n"(kSums), "n"(kWeights), "n"(kInputs));
  }
  template <int kSums, int kWeights, int kInputs>
  SPRAT_INLINE static void multiply_bf16() {
    asm volatile("tdpbf16ps %%tmm%c1, %%tmm%c2, %%tmm%c0" ::"n"(kSums), "n"(kWeights),
                 "n"(kInputs));
  }
};

}  // namespace sprat::cpu
