#pragma once

#include <algorithm>

#include "cuda/device/decoders.cuh"
#include "cuda/product.h"
#include "cuda/scales.h"

namespace sprat::cuda {

/// Where the scale of a run is applied.
enum class Scaling : uint8_t {
  Weights,  ///< To each decoded weight, in the operand type.
  Sums,     ///< By the kernel, to the run's sums in fp32.
};

/// Where a lane's codes and factors of one tile start, in bytes from some place in shared memory.
struct LaneOffsets {
  int codes;
  int scales;
  int zeros;
};

/// Decodes a tile into A fragments, for both kernel families. It lives in registers, so it must be
/// called with every step in order, from an unrolled loop.
template <int kFormatIndex, Operand kOperand, Scaling kScaling>
class TileReader {
  static constexpr Format format() { return kFormats[kFormatIndex]; }
  static constexpr Code kCode = format().code;
  static constexpr ScaleType kNarrowScale = format().narrow_scale_type();
  static constexpr bool kIsLean = format().is_lean;
  static constexpr bool kHasFixedScales = format().has_fixed_scales();
  static constexpr int kChunkColumns = format().chunk_columns();
  static constexpr int kColumnsPerStep = kStepBytes / size_of(kOperand);
  static constexpr bool kIsWide = size_of(kOperand) == 2;
  using Decode = Decoder<kCode, kOperand>;
  using P = Pair<kIsWide ? kOperand : Operand::F16>;
  /// A gap as wide as fp32's range cannot be left to the sums.
  static constexpr bool kMultiplies =
      !is_plain(kCode) && kIsWide &&
      (kScaling == Scaling::Weights || (P::kIsBf16 && Decode::gap(0) != 0));
  /// The part of the decoder's gap that a factor in the operand type has no room for.
  static constexpr int kLeftGap =
      kMultiplies ? std::max(Decode::gap(0) + format().top_exponent() + 1 - P::kBias, 0)
                  : Decode::gap(0);

 public:
  static constexpr int kCodeBytes = format().code_bytes();
  static constexpr int kSteps = kChunkColumns / kColumnsPerStep;
  static constexpr int kRunSteps = format().reload_columns / kColumnsPerStep;
  /// Plain weights have no scales, and int8 sums are only used where rows have no runs.
  static constexpr bool kHasScales = !is_plain(kCode) && kOperand != Operand::Int8;
  /// What multiplies the finished sums.
  static constexpr float kResultScale =
      (kCode == Code::Int4 && !kIsWide ? -1.0F : 1.0F) * (1 << kLeftGap);

  /// `codes` and `factors` are the tile's own offsets.
  static SPRAT_DEVICE LaneOffsets locate(int codes, int factors, const TileLayout& layout,
                                         unsigned lane) {
    // ldmatrix takes both rows of one step, then both of the next.
    const unsigned matrix = lane / 8 % 2 * (kChunkColumns / kStepColumns) + lane / 16;
    const unsigned piece = bits_of(kCode) == 8 ? matrix * kTileRowPairs + lane % 8 : lane;
    const unsigned pair = format().can_share_scales() ? lane / 4 & layout.pair_mask : lane / 4;
    const unsigned index = kRuns == 1 || kHasFixedScales
                               ? pair * 2 * kRuns
                               : lane / 4 * 2 * kChunkColumns >> layout.run_shift;
    return {static_cast<int>(codes + piece * kPieceBytes),
            static_cast<int>(factors + index * (kHasFixedScales ? 1 : layout.scale_bytes)),
            static_cast<int>(factors + layout.zeros_offset + index)};
  }

  /// Loads the codes of half a chunk, ahead of `decode`.
  SPRAT_DEVICE void load_half(const std::byte* base, LaneOffsets offsets, int half) {
#pragma unroll
    for (int step = half * kSteps / 2; step < (half + 1) * kSteps / 2; step += kLoadSteps) {
      load_words(base + offsets.codes, step);
    }
  }

  SPRAT_DEVICE Fragment read(const std::byte* base, LaneOffsets offsets, const TileLayout& layout,
                             int step) {
    if (step % kLoadSteps == 0) load_words(base + offsets.codes, step);
    return decode(base, offsets, layout, step);
  }

  SPRAT_DEVICE Fragment decode(const std::byte* base, LaneOffsets offsets, const TileLayout& layout,
                               int step) {
    if (step % kRunSteps == 0) load_run(base + offsets.scales, base + offsets.zeros, layout, step);
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment.registers[i] = scaled(Decode::decode(&words_[step * kStepWords], i), i % 2);
    }
    return fragment;
  }

  /// With `Scaling::Sums`, what multiplies the sums of the current run for the rows of the pair.
  SPRAT_DEVICE float2 sum_scales() const { return scales_; }

  /// A pair's scales, or ones. Written as selects, so that it needs no branch.
  static SPRAT_DEVICE float2 load_scales(const std::byte* stored, const TileLayout& layout) {
    const bool is_narrow = layout.scale_bytes == size_of(kNarrowScale);
    float2 scales;
    if constexpr (kNarrowScale == ScaleType::F16) {
      using Half = Pair<Operand::F16>;
      scales = Half::to_floats(is_narrow ? *reinterpret_cast<const uint32_t*>(stored)
                                         : Half::power_of_two(0));
    } else {
      scales = e8m0_pair(is_narrow ? *reinterpret_cast<const uint16_t*>(stored) : 0x7F7F);
    }
    if (layout.scale_bytes == sizeof(float)) scales = *reinterpret_cast<const float2*>(stored);
    return scales;
  }

 private:
  static constexpr int kStepWords = kCodeBytes / (kSteps * kWarpLanes * 4);
  static constexpr int kLoadWords = kStepWords > kPieceWords ? kStepWords : kPieceWords;
  static constexpr int kLoadSteps = kLoadWords / kStepWords;
  static constexpr int kRuns = kSteps / kRunSteps;
  static constexpr bool kHasZeros = is_integer(kCode) && kIsWide;
  /// One multiplication and addition then takes out the zero point as well. That is exact where the
  /// zero point or the factor is a power of two.
  static constexpr bool kFoldsZeros =
      Decode::kIsProportional && (kIsLean || kScaling == Scaling::Sums);

  static SPRAT_DEVICE float2 e8m0_pair(uint32_t bytes) {
    return {__uint_as_float((bytes & 0xFF) << 23), __uint_as_float((bytes & 0xFF00) << 15)};
  }

  SPRAT_DEVICE void load_words(const std::byte* codes, int step) {
    const int load = step / kLoadSteps;
    uint32_t* words = &words_[step * kStepWords];
    if constexpr (bits_of(kCode) == 8) {
      load_matrices(shared_address(codes) + 2 * load * kTileRowPairs * kPieceBytes, words);
    } else {
      constexpr int kPieces = kLoadWords / kPieceWords;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const uint4 piece =
            reinterpret_cast<const uint4*>(codes)[(load * kPieces + i) * kWarpLanes];
        memcpy(&words[i * kPieceWords], &piece, sizeof(piece));
      }
    }
  }

  static SPRAT_DEVICE uint32_t factors_of(float2 scales) {
    constexpr uint32_t kGaps =
        P::powers_of_two(Decode::gap(0) - kLeftGap, Decode::gap(1) - kLeftGap);
    if constexpr (kScaling == Scaling::Sums) return kGaps;
    if constexpr (Decode::gap(0) == 0) return P::from_floats(scales.x, scales.y);
    if constexpr (P::kIsBf16) return P::multiply(P::from_floats(scales.x, scales.y), kGaps);
    constexpr float kGap = 1 << (P::kIsBf16 ? 0 : Decode::gap(0) - kLeftGap);
    return P::from_floats(scales.x * kGap, scales.y * kGap);
  }

  /// A pair's scales for the whole chunk are one load, and each run's bytes move into the
  /// operand's exponent.
  SPRAT_DEVICE void load_fixed_run(const std::byte* scales, int run) {
    static_assert(kScaling == Scaling::Weights);
    if (run == 0) {
      const auto words =
          *reinterpret_cast<const std::conditional_t<kRuns == 8, uint4, uint2>*>(scales);
      memcpy(scale_words_, &words, sizeof(words));
    }
    const uint32_t bytes = __byte_perm(scale_words_[run / 2], 0, run % 2 == 0 ? 0x4140 : 0x4342);
    constexpr bool kIsE5m3 = kNarrowScale == ScaleType::E5M3;
    constexpr int kStoredBias = kIsE5m3 ? 15 + kE5m3Exponent : 127;
    constexpr int kShift = P::kMantissaBits - (kIsE5m3 ? 3 : 0);
    constexpr int kRebias = Decode::gap(0) - kLeftGap - kStoredBias;
    if constexpr (kRebias + P::kBias >= 0) {
      factors_ = bytes * (1 << kShift) + P::power_of_two(kRebias);
    } else {
      factors_ = factors_of(e8m0_pair(scale_words_[run / 2] >> (run % 2 * 16)));
    }
  }

  SPRAT_DEVICE void load_run(const std::byte* scales, const std::byte* zeros,
                             const TileLayout& layout, int step) {
    const int index = 2 * (step * kColumnsPerStep >> layout.run_shift);
    if constexpr (kHasFixedScales) {
      load_fixed_run(scales, step / kRunSteps);
    } else if constexpr (kHasScales) {
      scales_ = load_scales(scales + index * layout.scale_bytes, layout);
      if constexpr (kMultiplies) factors_ = factors_of(scales_);
    }
    if constexpr (kHasZeros) {
      zeros_ = Decode::zero_terms(!kIsLean && layout.has_zeros()
                                      ? *reinterpret_cast<const uint16_t*>(zeros + index)
                                      : midpoint(kCode) * 0x101);
      if constexpr (kFoldsZeros) zeros_ = P::multiply(zeros_ ^ 0x80008000, factors_);
    }
  }

  SPRAT_DEVICE uint32_t scaled(uint32_t weights, int row) const {
    if constexpr (kFoldsZeros) {
      return P::multiply_add(weights, P::both(factors_, row), P::both(zeros_, row));
    }
    if constexpr (kHasZeros) weights = P::subtract(weights, P::both(zeros_, row));
    return kMultiplies ? P::multiply(weights, P::both(factors_, row)) : weights;
  }

  uint32_t words_[kSteps * kStepWords];
  uint32_t scale_words_[kPieceWords];
  /// These two have the first row of the pair in their low half.
  uint32_t factors_ = 0;
  uint32_t zeros_ = 0;
  float2 scales_;
};

}  // namespace sprat::cuda
