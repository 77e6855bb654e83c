#pragma once

// What every 64-bit Arm CPU has. scalar.h and avx2.h say what each member means.

#include <arm_neon.h>

#include "cpu/isa/vectors.h"

namespace sprat::cpu {

struct Neon : Vectors<16> {
  static constexpr const char* kName = "neon";
  static constexpr int kRegisters = 32;
  static constexpr int kDecodingTokens = 3;
  static constexpr int kTileTokens = 5;
  static constexpr int kByteColumns = 0;

  template <class Vector>
  SPRAT_INLINE static Vector pin(Vector vector) {
    asm("" : "+w"(vector));
    return vector;
  }

  /// No instruction adds pairs of products, so this parts the weights, which a tile does once for
  /// all of its tokens. Every lane of `inputs` must be the same, as it is in a tile.
  SPRAT_INLINE static Words dot_shorts(Words sums, Words weights, Words inputs) {
    const auto pairs = reinterpret_cast<int32x4_t>(weights);
    const auto both = reinterpret_cast<int16x8_t>(inputs);
    const int32x4_t low =
        vmlal_laneq_s16(reinterpret_cast<int32x4_t>(sums), vmovn_s32(pairs), both, 0);
    return reinterpret_cast<Words>(vmlal_laneq_s16(low, vshrn_n_s32(pairs, 16), both, 1));
  }

  SPRAT_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) {
    return vfmaq_f32(c, a, b);
  }

  SPRAT_INLINE static Words look_up(const uint8_t* table, Words indices) {
    return reinterpret_cast<Words>(
        vqtbl1q_u8(vld1q_u8(table), reinterpret_cast<uint8x16_t>(indices)));
  }

  /// The lanes' low halves, then their high halves.
  SPRAT_INLINE static Words sort_halves(Words pairs) {
    const auto halves = reinterpret_cast<Halves>(pairs);
    return reinterpret_cast<Words>(__builtin_shufflevector(halves, halves, 0, 2, 4, 6, 1, 3, 5, 7));
  }
  SPRAT_INLINE static Floats widen_f16(Words sorted, int half) {
    const auto halves = reinterpret_cast<float16x8_t>(sorted);
    return half == 0 ? vcvt_f32_f16(vget_low_f16(halves)) : vcvt_high_f32_f16(halves);
  }

  SPRAT_INLINE static Words load_u8(const void* source) {
    return vmovl_u16(vget_low_u16(vmovl_u8(four_bytes(source))));
  }
  SPRAT_INLINE static Words load_u16(const void* source) {
    return vmovl_u16(load_unaligned<uint16x4_t>(source));
  }
  SPRAT_INLINE static Floats load_f16(const void* source) {
    return vcvt_f32_f16(load_unaligned<float16x4_t>(source));
  }
  /// Goes through fp16, as `E4m3ToF32` does.
  SPRAT_INLINE static Floats load_e4m3(const void* source) {
    const int16x8_t shifted = vshll_n_s8(vreinterpret_s8_u8(four_bytes(source)), 7);
    return widen_f16(reinterpret_cast<Words>(shifted) & 0xBF80BF80, 0) * 256;
  }

  SPRAT_INLINE static void store_u8(Words values, void* out) {
    const uint16x4_t halves = vmovn_u32(values);
    store(vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0), out);
  }
  SPRAT_INLINE static void store_u16(Words values, void* out) { store(vmovn_u32(values), out); }
  SPRAT_INLINE static void store_f16(Floats values, void* out) { store(vcvt_f16_f32(values), out); }

 private:
  SPRAT_INLINE static uint8x8_t four_bytes(const void* source) {
    return vreinterpret_u8_u32(vdup_n_u32(load_unaligned<uint32_t>(source)));
  }
};

}  // namespace sprat::cpu
