#pragma once

#include "core/small_floats.h"
#include "cuda/device/decoders.cuh"
#include "cuda/product.h"

namespace sprat::cuda {

/// Where the scale of a run is applied.
enum class Scaling : uint8_t {
  Weights,  ///< To each decoded weight, in the operand type.
  Sums,     ///< By the kernel, to the run's sums in fp32: cheaper when tokens are few.
};

/// A tile in shared memory.
struct Tile {
  const std::byte* codes;
  const std::byte* factors;
};

/// Decodes a tile into A fragments, for both kernel families. It lives in
/// registers, so it must be called with every step in order, from an unrolled loop.
template <int kFormatIndex, Operand kOperand, Scaling kScaling>
class TileReader {
  static constexpr Code kCode = kFormats[kFormatIndex].code;
  static constexpr DType kNarrowScale = kFormats[kFormatIndex].narrow_scale_type();
  static constexpr int kColumnsPerStep = kStepBytes / size_of(kOperand);
  using Decode = Decoder<kCode, kOperand>;

 public:
  static constexpr int kCodeBytes = kFormats[kFormatIndex].code_bytes();
  static constexpr int kSteps = kFormats[kFormatIndex].chunk_columns() / kColumnsPerStep;
  static constexpr int kRunSteps = kFormats[kFormatIndex].reload_columns / kColumnsPerStep;
  /// Plain weights have no scales, and int8 sums are only used where rows have no runs.
  static constexpr bool kHasScales = !is_plain(kCode) && kOperand != Operand::Int8;

  SPRAT_DEVICE Fragment read(Tile tile, const TileLayout& layout, unsigned lane, int step) {
    if (step % kLoadSteps == 0) load_words(tile.codes, lane, step / kLoadSteps);
    if (step % kRunSteps == 0) load_run(tile.factors, layout, lane / 4, step);
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment.registers[i] =
          scaled(Decode::decode(&words_[step % kLoadSteps * kStepWords], zeros_, i), i % 2);
    }
    return fragment;
  }

  /// With `Scaling::Sums`, what multiplies the sums of the current run for a row of the pair.
  SPRAT_DEVICE float sum_scale(int row) const {
    return scales_[row] * (kClosesGapInFragment ? 1 : power_of_two(Decode::kExponentGap));
  }

 private:
  static constexpr int kStepWords = kCodeBytes / (kSteps * kWarpLanes * 4);
  static constexpr int kLoadWords = kStepWords > kPieceWords ? kStepWords : kPieceWords;
  static constexpr int kLoadSteps = kLoadWords / kStepWords;
  /// bf16's gap is as wide as fp32's range, so products would underflow.
  static constexpr bool kClosesGapInFragment =
      kOperand == Operand::BF16 && Decode::kExponentGap != 0;

  SPRAT_DEVICE void load_words(const std::byte* codes, unsigned lane, int load) {
    constexpr int kPieces = kLoadWords / kPieceWords;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint4 piece =
          reinterpret_cast<const uint4*>(codes)[(load * kPieces + i) * kWarpLanes + lane];
      memcpy(&words_[i * kPieceWords], &piece, sizeof(piece));
    }
  }

  /// A pair of narrow scales, or of ones. Written as a select, so that it needs no branch.
  static SPRAT_DEVICE float2 load_narrow_scales(const std::byte* scales, int slot, bool exist) {
    using Half = Pair<Operand::F16>;
    if constexpr (kNarrowScale == DType::F16) {
      return Half::to_floats(exist ? reinterpret_cast<const uint32_t*>(scales)[slot]
                                   : Half::power_of_two(0));
    } else if constexpr (kNarrowScale == DType::E4M3) {
      const uint32_t bytes = exist ? reinterpret_cast<const uint16_t*>(scales)[slot] : 0x7878;
      return Half::to_floats(__byte_perm(bytes, 0, 0x4140) << 7);
    } else {
      const uint32_t bytes = exist ? reinterpret_cast<const uint16_t*>(scales)[slot] : 0x7F7F;
      return {__uint_as_float((bytes & 0xFF) << 23), __uint_as_float((bytes & 0xFF00) << 15)};
    }
  }

  SPRAT_DEVICE void load_run(const std::byte* factors, const TileLayout& layout, unsigned pair,
                             int step) {
    const int slot = (step * kColumnsPerStep >> layout.run_shift) * kTileRowPairs + pair;
    if constexpr (kHasScales) {
      float2 scales =
          load_narrow_scales(factors, slot, layout.scale_bytes == size_of(kNarrowScale));
      if (layout.scale_bytes == sizeof(float)) {
        scales = reinterpret_cast<const float2*>(factors)[slot];
      }
      scales_[0] = scales.x;
      scales_[1] = scales.y;
    }
    if constexpr (is_integer(kCode) && size_of(kOperand) == 2) {
      const uint32_t zeros =
          layout.has_zeros()
              ? reinterpret_cast<const uint16_t*>(factors + layout.zeros_offset)[slot]
              : midpoint(kCode) * 0x101;
      zeros_[0] = Decode::zero_term(zeros & 0xFF, 0);
      zeros_[1] = Decode::zero_term(zeros >> 8, 1);
    }
  }

  SPRAT_DEVICE uint32_t scaled(uint32_t weights, int row) const {
    if constexpr (kHasScales && kScaling == Scaling::Weights) {
      const float factor = scales_[row] * power_of_two(Decode::kExponentGap);
      return Pair<kOperand>::multiply(weights, Pair<kOperand>::from_floats(factor, factor));
    } else if constexpr (kClosesGapInFragment) {
      return Pair<kOperand>::multiply(weights, Pair<kOperand>::power_of_two(Decode::kExponentGap));
    } else {
      return weights;
    }
  }

  uint32_t words_[kLoadWords];
  uint32_t zeros_[2];
  float scales_[2];
};

}  // namespace sprat::cuda
