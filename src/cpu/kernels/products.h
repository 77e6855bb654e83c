#pragma once

#include "cpu/kernel_set.h"

namespace sprat::cpu {

/// The multiply-add of one operand type.
template <class Isa, Operand kOperand>
struct Products {
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;

  static constexpr bool kIsInteger = kOperand == Operand::Int8 || kOperand == Operand::Int16;
  /// Whether a lane holds two 16-bit sums: of its first two columns, and of its last two.
  static constexpr bool kSplitsSums = kOperand == Operand::Int8 && Isa::kSplitsByteSums;
  static constexpr int kPerLane = kWordBytes / operand_bytes(kOperand);

  SPRAT_INLINE static auto zero() {
    if constexpr (kIsInteger) {
      return Words{};
    } else {
      return Floats{};
    }
  }
  using Sums = decltype(zero());

  SPRAT_INLINE static Sums add(Sums sums, Words weights, Words inputs) {
    if constexpr (kOperand == Operand::Int8) {
      return Isa::dot_bytes(sums, weights, inputs);
    } else if constexpr (kOperand == Operand::Int16) {
      return Isa::dot_shorts(sums, weights, inputs);
    } else if constexpr (kOperand == Operand::BF16) {
      return Isa::dot_bf16(sums, weights, inputs);
    } else {
      return Isa::multiply_add(reinterpret_cast<Floats>(weights), reinterpret_cast<Floats>(inputs),
                               sums);
    }
  }

  /// One lane of sums that holds the total of `values`, which has a column in each lane.
  SPRAT_INLINE static uint32_t total(Words values) {
    if constexpr (kSplitsSums) {
      static_assert(Isa::kLanes == 8);
      const uint32_t both = Isa::sum_of_lanes(values << Words{0, 0, 16, 16, 0, 0, 16, 16});
      return both + ((both & 0x8000) << 1);  // Returns what a negative first sum borrowed.
    } else {
      return Isa::sum_of_lanes(values);
    }
  }

  /// Such a lane times each row's zero point.
  SPRAT_INLINE static Words multiples(uint32_t lane, Words zeros) {
    if constexpr (!kSplitsSums) return zeros * lane;
    using Halves = typename Isa::Halves;
    return reinterpret_cast<Words>(reinterpret_cast<Halves>(zeros | zeros << 16) *
                                   reinterpret_cast<Halves>(Isa::splat(lane)));
  }

  SPRAT_INLINE static Floats to_floats(Words sums) {
    if constexpr (kSplitsSums) sums = Isa::finish_bytes(sums);
    return Isa::to_floats(sums);
  }
  SPRAT_INLINE static Floats to_floats(Floats sums) { return sums; }
};

template <class Isa, class Floats>
SPRAT_INLINE void add_product(Floats values, Floats scales, float* sums) {
  Isa::store(Isa::multiply_add(values, scales, load_unaligned<Floats>(sums)), sums);
}

}  // namespace sprat::cpu
