#pragma once

#include "cpu/kernel_set.h"

namespace sprat::cpu {

/// The multiply-add of one operand type.
template <class Isa, Operand kOperand>
struct Products {
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;

  static constexpr bool kIsInteger = kOperand == Operand::Int8 || kOperand == Operand::Int16;
  /// Whether each lane is one integer all along, and so can start from an offset.
  static constexpr bool kSumsAreIntegers =
      kOperand == Operand::Int16 || (kOperand == Operand::Int8 && !Isa::kSplitsByteSums);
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

  SPRAT_INLINE static Floats to_floats(Words sums) { return Isa::to_floats(sums); }
  SPRAT_INLINE static Floats to_floats(Floats sums) { return sums; }
};

}  // namespace sprat::cpu
