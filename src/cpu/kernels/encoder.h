#pragma once

// Turns a token's fp32 values into records, in packed column order.

#include "cpu/kernels/products.h"
#include "cpu/kernels/rows.h"

namespace sprat::cpu {

template <class Isa, Operand kOperand>
class Encoder {
 public:
  /// `Multiplier::encode`.
  static void encode(const InputPlan& plan, const float* row, const float* group_scales,
                     const Records& records, int64_t token) {
    alignas(kCacheLine) float buffer[kChunk];
    for (int64_t first = 0, at = token; first < plan.columns;
         first += kChunk, at += records.tokens) {
      const auto count = static_cast<int>(smaller<int64_t>(kChunk, plan.columns - first));
      const float* values = row + first;
      if (plan.source_columns != nullptr) {
        for (int k = 0; k < count; ++k) buffer[k] = row[plan.source_columns[first + k]];
        values = buffer;
      }
      std::byte* record = records.values + at * kRecordBytes;
      if constexpr (kOperand == Operand::Int16) {
        if (plan.encoding == Encoding::Wide) {
          std::byte* residual = records.residuals + at * kRecordBytes;
          records.has_residual[at] = write_wide(plan, values, count, buffer, record, residual);
          continue;
        }
      }
      for (int begin = 0; begin < count; begin += plan.block) {
        const int end = smaller(begin + plan.block, count);
        Step step{1, 1};
        if (plan.encoding == Encoding::Codes) {
          step.size = group_scales[(first + begin) / plan.group_size];
        } else if (plan.encoding == Encoding::Int8) {
          step = int8_step(largest_bits(values + begin, end - begin));
        }
        write(plan, values, begin, end, step, record);
      }
      if ((first & (plan.span - 1)) != 0) {  // The span began in an earlier chunk.
        terms_of(record)->offset += terms_of(record - records.tokens * kRecordBytes)->offset;
      }
    }
  }

 private:
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kChunk = chunk_columns(kOperand);
  static constexpr int64_t kRecordBytes = record_bytes(kOperand);
  static constexpr uint32_t kInfinityBits = Rows<Isa>::kInfinityBits;
  /// Adding this rounds a small float to an integer, which then fills its low bits.
  static constexpr float kRounder = 0x1.8p23F;

  /// The spacing of a grid. It is NaN for inputs that are not finite, and so are their outputs.
  struct Step {
    float size;
    float inverse;
  };

  SPRAT_INLINE static SpanTerms* terms_of(std::byte* record) {
    return reinterpret_cast<SpanTerms*>(record + terms_offset(kOperand));
  }

  SPRAT_INLINE static uint32_t largest_bits(const float* values, int count) {
    Words largest{};
    for (int k = 0; k < count; k += kLanes) {
      largest = Isa::max(largest, Rows<Isa>::magnitude_bits(load_unaligned<Floats>(values + k)));
    }
    return Isa::largest_lane(largest);
  }

  SPRAT_INLINE static Step int8_step(uint32_t largest) {
    if (largest >= kInfinityBits) return {__builtin_nanf(""), 0};
    constexpr float kSmallest = 0x1p-118F;  // Keeps the step and its inverse normal.
    const float magnitude =
        bits_as<float>(largest) > kSmallest ? bits_as<float>(largest) : kSmallest;
    return {magnitude / 127, 127 / magnitude};
  }

  /// The smallest power of two that fits every value in an int16. Values of 128 steps or more keep
  /// the 8 significant bits of a bf16, so a bf16 input that large is exact.
  SPRAT_INLINE static Step wide_step(uint32_t largest) {
    if (largest >= kInfinityBits) return {__builtin_nanf(""), 0};
    constexpr uint32_t kHalfStep = 1U << 8;  // What would round up to 2^15 takes the next size.
    const int exponent = static_cast<int>((largest + kHalfStep) >> 23) - 127 - 14;
    const int normal = exponent > -126 ? exponent : -126;
    return {power_of_two(normal), power_of_two(-normal)};
  }

  /// Whether a few large values have left most others with fewer bits than a bf16 has.
  SPRAT_INLINE static bool has_outliers(const float* values, int count, Step step) {
    constexpr uint32_t kAlwaysFew = 4;
    const auto threshold = bits_as<uint32_t>(128 * step.size);
    Words large{};
    Words nonzero{};
    for (int k = 0; k < count; k += kLanes) {
      const Words bits = Rows<Isa>::magnitude_bits(load_unaligned<Floats>(values + k));
      large = bits >= threshold ? large + 1 : large;
      nonzero = bits != 0 ? nonzero + 1 : nonzero;
    }
    const uint32_t both = Isa::sum_of_lanes(large << 16 | nonzero);
    const uint32_t large_count = both >> 16;
    const uint32_t nonzero_count = both & 0xFFFF;
    return large_count < nonzero_count && large_count <= kAlwaysFew + nonzero_count / 4;
  }

  /// Returns whether it wrote `residual` too. `buffer` may be `values`.
  SPRAT_INLINE static bool write_wide(const InputPlan& plan, const float* values, int count,
                                      float* buffer, std::byte* record, std::byte* residual) {
    const Step step = wide_step(largest_bits(values, count));
    write(plan, values, 0, count, step, record);
    if (step.inverse == 0 || !has_outliers(values, count, step)) return false;
    for (int k = 0; k < count; k += kLanes) {
      const Floats steps = load_unaligned<Floats>(values + k) * step.inverse;
      Isa::store((steps - (steps + kRounder - kRounder)) * step.size, buffer + k);
    }
    write(plan, buffer, 0, count, wide_step(largest_bits(buffer, count)), residual);
    return true;
  }

  /// Writes the operands and terms of the spans in [begin, end).
  SPRAT_INLINE static void write(const InputPlan& plan, const float* values, int begin, int end,
                                 Step step, std::byte* record) {
    const int span = plan.span;
    const bool interleave = kOperand != Operand::Int8 && plan.interleave;
    SpanTerms* terms = terms_of(record) + (begin >> __builtin_ctz(span));
    for (int k = begin; k < end; ++terms) {
      Words sum{};
      for (const int span_end = smaller(k + span, end); k < span_end; k += kLanes) {
        auto bits = load_unaligned<Words>(values + k);
        if (interleave) bits = Isa::interleave(bits);
        const auto inputs = reinterpret_cast<Floats>(bits);
        std::byte* out = record + k * operand_bytes(kOperand);
        if constexpr (kOperand == Operand::F32) {
          Isa::store(inputs, out);
        } else if constexpr (kOperand == Operand::BF16) {
          Isa::store_u16(Rows<Isa>::to_bf16(inputs), out);
        } else {
          const Words codes = reinterpret_cast<Words>(inputs * step.inverse + kRounder) -
                              bits_as<uint32_t>(kRounder);
          sum += codes;
          if constexpr (kOperand == Operand::Int8) Isa::store_u8(codes, out);
          if constexpr (kOperand == Operand::Int16) Isa::store_u16(codes, out);
        }
      }
      *terms = {step.size, Products<Isa, kOperand>::total(-sum * plan.zero)};
    }
  }
};

}  // namespace sprat::cpu
