#pragma once

// What a matrix unit adds to a path that has bf16 products. The rules of instantiate.h hold here.

#include "cpu/kernels/expand.h"
#include "cpu/kernels/matrix.h"

namespace sprat::cpu {

/// `decode` is the cost of getting a column of weights into matrix registers. All were fitted to
/// Sapphire Rapids, where products wait for the second-level cache about half of the time.
template <class Isa, Operand kOperand>
void use_matrices(Multiplier& multiplier, float decode) {
  multiplier.operand = kOperand;
  multiplier.matrix = MatrixKernel<Isa, kOperand>::multiply;
  multiplier.longest_span = MatrixKernel<Isa, kOperand>::kSlabColumns;
  multiplier.cost = {.decode = decode, .product = 0.15F * operand_bytes(kOperand), .span = 10};
}

/// Bytes are decoded and encoded as for the vector units.
template <class Isa, class Bytes>
void add_byte_matrices(KernelSet& set, Code code, float decode) {
  const auto index = static_cast<int>(code);
  Multiplier& multiplier = set.variants[index][static_cast<int>(Variant::MatrixBytes)];
  multiplier = set.multipliers[index][static_cast<int>(Operand::Int8)];
  if constexpr (Bytes::kColumns != kWordBytes) {
    using Converter = Unscaled<IntegerDecoder<Isa, Bytes, Operand::Int8>>;
    multiplier.expand = expand<Isa, Operand::Int8, Converter, kMatrixPanelRows>;
  }
  use_matrices<Isa, Operand::Int8>(multiplier, decode);
}

template <class Isa>
void add_bf16_matrices(KernelSet& set, Code code, Prescaling prescaling, Expander expander,
                       float decode) {
  const Variant variant =
      prescaling == Prescaling::None ? Variant::MatrixCodes : Variant::MatrixPrescaled;
  Multiplier& multiplier = set.variants[static_cast<int>(code)][static_cast<int>(variant)];
  multiplier.encode =
      set.multipliers[static_cast<int>(Code::BF16)][static_cast<int>(Operand::BF16)].encode;
  multiplier.expand = expander;
  multiplier.prescaling = prescaling;
  use_matrices<Isa, Operand::BF16>(multiplier, decode);
}

template <class Isa, class Converter>
void add_code_matrices(KernelSet& set, Code code, float decode) {
  add_bf16_matrices<Isa>(set, code, Prescaling::None,
                         expand<Isa, Operand::BF16, Converter, kMatrixPanelRows>, decode);
}

template <class Isa, class Values, Prescaling kPrescaling>
void add_prescaled_matrices(KernelSet& set, Code code, float decode) {
  using Converter = ThroughFloats<Isa, Values, kPrescaling>;
  add_bf16_matrices<Isa>(set, code, kPrescaling,
                         expand<Isa, Operand::BF16, Converter, kMatrixPanelRows>, decode);
}

template <class Isa>
void add_matrix_kernels(KernelSet& set) {
  using enum Code;
  set.name = Isa::kName;
  add_byte_matrices<Isa, Int4Bytes<Isa>>(set, Int4, 5);
  add_byte_matrices<Isa, E2m1Bytes<Isa>>(set, E2M1, 5);
  add_byte_matrices<Isa, Int8Bytes<Isa>>(set, Int8, 4);
  add_bf16_matrices<Isa>(set, BF16, Prescaling::None, nullptr, 10);
  add_code_matrices<Isa, CenteredInt4<Isa>>(set, Int4, 6);
  add_code_matrices<Isa, Unscaled<E2m1ToBf16<Isa>>>(set, E2M1, 6);
  add_code_matrices<Isa, ThroughFloats<Isa, Int8Values<Isa>, Prescaling::None>>(set, Int8, 12);
  add_code_matrices<Isa, Unscaled<E4m3ToBf16<Isa>>>(set, E4M3, 8);
  add_prescaled_matrices<Isa, Int4Values<Isa>, Prescaling::Rounded>(set, Int4, 14);
  add_prescaled_matrices<Isa, E2m1Values<Isa>, Prescaling::Exact>(set, E2M1, 9);
  add_prescaled_matrices<Isa, Int8Values<Isa>, Prescaling::Rounded>(set, Int8, 16);
  add_prescaled_matrices<Isa, E4m3Values<Isa>, Prescaling::Rounded>(set, E4M3, 18);
  set.spin_integers = spin_matrices<Isa, Operand::Int8>;
  set.spin_floats = spin_matrices<Isa, Operand::BF16>;
}

}  // namespace sprat::cpu
