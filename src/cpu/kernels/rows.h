#pragma once

// Kernels on a token's values in their natural order: on the way in, and on the way out.

#include "core/input_rounding.h"
#include "cpu/kernel_set.h"

namespace sprat::cpu {

template <class Isa>
struct Rows {
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr uint32_t kInfinityBits = 0x7F800000;

  /// These order like the magnitudes, with infinity and NaN on top.
  SPRAT_INLINE static Words magnitude_bits(Floats values) {
    return reinterpret_cast<Words>(values) & 0x7FFFFFFF;
  }

  /// `float_to_bf16` in each lane.
  SPRAT_INLINE static Words to_bf16(Floats values) {
    const auto bits = reinterpret_cast<Words>(values);
    const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return magnitude_bits(values) > kInfinityBits ? Isa::splat(0x7FC0U) : rounded;
  }

  /// `KernelSet::load_row`.
  static void load(const void* input, DType dtype, float factor, const float* factors,
                   int64_t columns, float* __restrict row) {
    const auto* bytes = static_cast<const std::byte*>(input);
    int64_t k = 0;
    if (dtype == DType::F32) {
      memcpy(row, input, columns * sizeof(float));
    } else if (dtype == DType::BF16) {
      for (; k + kLanes <= columns; k += kLanes) {
        Isa::store(Isa::load_u16(bytes + 2 * k) << 16, row + k);
      }
      for (; k < columns; ++k) row[k] = bf16_to_float(load_unaligned<uint16_t>(bytes + 2 * k));
    } else {
      for (; k + kLanes <= columns; k += kLanes) Isa::store(Isa::load_f16(bytes + 2 * k), row + k);
      for (; k < columns; ++k) row[k] = f16_to_float(load_unaligned<uint16_t>(bytes + 2 * k));
    }
    if (factor != 1) {
      for (k = 0; k < columns; ++k) row[k] *= factor;
    }
    if (factors == nullptr) return;
    for (k = 0; k < columns; ++k) row[k] *= factors[k];
  }

  /// `KernelSet::round_row`.
  static void round(const InputFormat& format, int64_t columns, float* row, float* group_scales) {
    using Type = InputFormat::Type;
    const bool grouped = format.scaling == InputFormat::Scaling::PerGroup;
    const int64_t group_size = grouped ? format.group_size : columns;
    const bool rescales = group_scales == nullptr;
    Grids grids;
    InputGrid grid{};
    int64_t group_end = 0;
    for (int64_t first = 0; first < columns; first += kBatch) {
      const int64_t end = smaller(first + kBatch, columns);
      for (int64_t k = first; k < end; k = smaller(group_end, end)) {
        if (k == group_end) {
          group_end = smaller(k + group_size, columns);
          grid = grid_of(format, row + k, group_end - k);
          if (!rescales) *group_scales++ = grid.scale;
        }
        for (int64_t i = k; i < smaller(group_end, end); i += kLanes) {
          Isa::store(Isa::splat(grid.scale), grids.scales + (i - first));
          Isa::store(Isa::splat(grid.zero_point), grids.zero_points + (i - first));
        }
      }
      float* values = row + first;
      if (format.type == Type::Int8) round_batch<Type::Int8>(grids, rescales, end - first, values);
      if (format.type == Type::E4M3) round_batch<Type::E4M3>(grids, rescales, end - first, values);
      if (format.type == Type::E2M1) round_batch<Type::E2M1>(grids, rescales, end - first, values);
    }
  }

  /// `KernelSet::store`.
  static void store(const float* sums, float factor, const float* row_scales, const float* bias,
                    const OutputTile& out) {
    if (out.routes != nullptr) return add_to_tokens(sums, factor, row_scales, bias, out);
    if (out.dtype == DType::F32) store_as<DType::F32>(sums, factor, row_scales, bias, out);
    if (out.dtype == DType::F16) store_as<DType::F16>(sums, factor, row_scales, bias, out);
    if (out.dtype == DType::BF16) store_as<DType::BF16>(sums, factor, row_scales, bias, out);
  }

 private:
  /// The grid of each value in a batch, so that rounding vectorizes however short the groups are.
  /// Filling it may overshoot by a vector.
  static constexpr int64_t kBatch = 256;
  struct alignas(kCacheLine) Grids {
    float scales[kBatch + kLanes];
    float zero_points[kBatch + kLanes];
  };

  /// The scale is NaN if any value is not finite, which makes all of the token's outputs NaN.
  SPRAT_INLINE static InputGrid grid_of(const InputFormat& format, const float* values,
                                        int64_t count) {
    // Negative floats order as unsigned integers do, above all positive ones. Flipping the sign
    // does the same for positive floats.
    constexpr uint32_t kSign = 0x80000000;
    Words lows = Isa::splat(kSign);
    Words highs = lows;
    for (int64_t k = 0; k + kLanes <= count; k += kLanes) {
      lows = Isa::max(lows, load_unaligned<Words>(values + k));
      highs = Isa::max(highs, load_unaligned<Words>(values + k) ^ kSign);
    }
    for (int64_t k = count - count % kLanes; k < count; ++k) {
      lows = Isa::max(lows, Isa::splat(bits_as<uint32_t>(values[k])));
      highs = Isa::max(highs, Isa::splat(bits_as<uint32_t>(values[k]) ^ kSign));
    }
    const uint32_t lowest = Isa::largest_lane(lows);
    const uint32_t highest = Isa::largest_lane(highs) ^ kSign;
    if (highest >= kInfinityBits || (lowest ^ kSign) >= kInfinityBits) {
      return {__builtin_nanf(""), 0};
    }
    return input_grid(format, bits_as<float>(lowest), bits_as<float>(highest));
  }

  template <InputFormat::Type kType>
  static void round_batch(const Grids& grids, bool rescales, int64_t count,
                          float* __restrict values) {
    for (int64_t k = 0; k < count; ++k) {
      const float scale = grids.scales[k];
      values[k] =
          round_input(kType, {scale, grids.zero_points[k]}, values[k]) * (rescales ? scale : 1);
    }
  }

  SPRAT_INLINE static Floats finish(const float* sums, float factor, const float* row_scales,
                                    const float* bias, int row) {
    const Floats values =
        load_unaligned<Floats>(sums + row) * factor * load_unaligned<Floats>(row_scales + row);
    return bias == nullptr ? values : values + load_unaligned<Floats>(bias + row);
  }

  static void add_to_tokens(const float* sums, float factor, const float* row_scales,
                            const float* bias, OutputTile out) {
    for (int token = 0; token < out.tokens; ++token, sums += kPanelRows) {
      const Route route = out.routes[token];
      auto* target = reinterpret_cast<float*>(out.data + route.token * out.row_bytes);
      for (int row = 0; row < kPanelRows; row += kLanes) {
        const Floats values = finish(sums, factor, row_scales, bias, row) * route.output_weight;
        Isa::store(load_unaligned<Floats>(target + row) + values, target + row);
      }
    }
  }

  template <DType kType>
  static void store_as(const float* sums, float factor, const float* row_scales, const float* bias,
                       OutputTile out) {
    constexpr int64_t kBytes = size_of(kType);
    alignas(kCacheLine) std::byte edge[kPanelRows * kBytes];
    for (int token = 0; token < out.tokens; ++token, sums += kPanelRows) {
      std::byte* target = out.data + token * out.row_bytes;
      std::byte* whole = out.columns == kPanelRows ? target : edge;
      for (int row = 0; row < kPanelRows; row += kLanes) {
        const Floats values = finish(sums, factor, row_scales, bias, row);
        if constexpr (kType == DType::F32) Isa::store(values, whole + row * kBytes);
        if constexpr (kType == DType::F16) Isa::store_f16(values, whole + row * kBytes);
        if constexpr (kType == DType::BF16) Isa::store_u16(to_bf16(values), whole + row * kBytes);
      }
      if (whole != target) memcpy(target, edge, out.columns * kBytes);
    }
  }
};

}  // namespace sprat::cpu
