#pragma once

// Fills a `KernelSet` for one instruction set. `Isa` must be local to the file that is compiled
// with its flags: every template here then has internal linkage, so the linker can never put one of
// them in place of baseline code. For the same reason kernels call nothing from the standard
// library's headers.

#include "cpu/kernels/activations.h"
#include "cpu/kernels/decoders.h"
#include "cpu/kernels/encoder.h"
#include "cpu/kernels/expand.h"
#include "cpu/kernels/probes.h"
#include "cpu/kernels/tile.h"

namespace sprat::cpu {

/// Tiles for up to `kTokens` tokens. Each has four vectors of rows if that leaves `kSpare`
/// registers for every one of them to load and decode in, and otherwise two.
template <class Isa, Operand kOperand, class Decoder, int kTokens, int kSpare = 2,
          bool kShortSpans = false>
void add_tiles(TileKernels& tiles) {
  static_assert(kTokens <= kMostNarrowTileTokens);
  if constexpr (kTokens > 1)
    add_tiles<Isa, kOperand, Decoder, kTokens - 1, kSpare, kShortSpans>(tiles);
  constexpr int kVectors =
      4 * ((kShortSpans ? 2 : 1) * kTokens + kSpare) <= Isa::kRegisters ? 4 : 2;
  tiles.for_tokens[kTokens] =
      Tile<Isa, kOperand, Decoder, kTokens, kVectors, kShortSpans>::multiply;
  tiles.most_tokens = kTokens;
}

/// The parts of a multiplier that depend only on its operand type.
template <class Isa, Operand kOperand>
Multiplier& start_multiplier(KernelSet& set, Code code) {
  Multiplier& multiplier = set.multipliers[static_cast<int>(code)][static_cast<int>(kOperand)];
  multiplier.operand = kOperand;
  multiplier.cost = {.product = 0.5F * operand_bytes(kOperand), .span = 6};
  multiplier.encode = Encoder<Isa, kOperand>::encode;
  multiplier.longest_span = chunk_columns(kOperand);
  add_tiles<Isa, kOperand, Verbatim<Isa, kOperand>, Isa::kTileTokens>(multiplier.expanded);
  return multiplier;
}

template <class Isa, Code kCode, Operand kOperand, class Decoder,
          int kTokens = Isa::kDecodingTokens, int kSpare = 2>
Multiplier& add_multiplier(KernelSet& set) {
  Multiplier& multiplier = start_multiplier<Isa, kOperand>(set, kCode);
  multiplier.zero = Decoder::kZero;
  multiplier.factor = Decoder::kFactor;
  if constexpr (Decoder::kColumns == Verbatim<Isa, kOperand>::kColumns) {
    multiplier.stored = multiplier.expanded;
  } else {
    add_tiles<Isa, kOperand, Decoder, kTokens, kSpare>(multiplier.stored);
    multiplier.expand = expand<Isa, kOperand, Unscaled<Decoder>>;
    multiplier.cost.decode = 1;
    // With few registers, decoding spills them, so it is never cheap for long.
    multiplier.expand_from = Decoder::kExpandFrom;
    if (Isa::kRegisters <= 16)
      multiplier.expand_from = smaller(Decoder::kExpandFrom, 3 * Isa::kDecodingTokens + 1);
  }
  return multiplier;
}

template <class Isa, Code kCode, class Values, Prescaling kPrescaling>
void add_prescaled_multiplier(KernelSet& set) {
  Multiplier& multiplier = start_multiplier<Isa, Operand::BF16>(set, kCode);
  multiplier.expand = expand<Isa, Operand::BF16, ThroughFloats<Isa, Values, kPrescaling>>;
  multiplier.prescaling = kPrescaling;
  multiplier.cost.decode = 3.5F;
}

template <class Isa, Code kCode, Operand kOperand, class Bytes>
void add_integer_multiplier(KernelSet& set, Variant for_short_spans) {
  using Decoder = IntegerDecoder<Isa, Bytes, kOperand>;
  // Bytes are decoded with fewer registers.
  constexpr int kTokens =
      kOperand == Operand::Int8 && Isa::kRegisters > 16 ? Isa::kTileTokens : Isa::kDecodingTokens;
  Multiplier& plain = add_multiplier<Isa, kCode, kOperand, Decoder, kTokens>(set);
  if constexpr (kOperand == Operand::Int8) {
    plain.largest_operand = Bytes::kLargest;
    plain.byte_columns = Isa::kByteColumns;
  }
  if constexpr (Isa::kRegisters > 16) {
    Multiplier& variant = set.variants[static_cast<int>(kCode)][static_cast<int>(for_short_spans)];
    variant = plain;
    add_tiles<Isa, kOperand, Decoder, Isa::kTileTokens, 3, true>(variant.stored);
    variant.expand = nullptr;
    variant.scales_chunks = kOperand == Operand::Int16;
    // Narrow tiles load and decode more for each product.
    variant.cost.product *= 1.06F;
    variant.cost.span = variant.scales_chunks ? 2.5F : 4;
  }
}

template <class Isa, Code kCode, class Bytes>
void add_integer_multipliers(KernelSet& set) {
  add_integer_multiplier<Isa, kCode, Operand::Int16, Bytes>(set, Variant::ShortInt16);
  if constexpr (Isa::kByteColumns / Bytes::kLargest >= kShortestRun) {
    add_integer_multiplier<Isa, kCode, Operand::Int8, Bytes>(set, Variant::ShortInt8);
  }
}

/// What integer dot products add to a path, or replace in it.
template <class Isa>
void add_integer_kernels(KernelSet& set) {
  set.name = Isa::kName;
  add_integer_multipliers<Isa, Code::Int4, Int4Bytes<Isa>>(set);
  add_integer_multipliers<Isa, Code::Int8, Int8Bytes<Isa>>(set);
  add_integer_multipliers<Isa, Code::E2M1, E2m1Bytes<Isa>>(set);
  set.spin_integers = spin<Isa, (Isa::kByteColumns != 0 ? Operand::Int8 : Operand::Int16)>;
}

template <class Isa, Code kCode, Operand kOperand>
void add_plain_multiplier(KernelSet& set) {
  add_multiplier<Isa, kCode, kOperand, PlainDecoder<Isa, kCode, kOperand>>(set);
}

/// Everything that a path needs.
template <class Isa>
void add_kernels(KernelSet& set) {
  add_integer_kernels<Isa>(set);
  add_multiplier<Isa, Code::E4M3, Operand::F32, E4m3ToF32<Isa>>(set).cost.decode = 4;
  add_plain_multiplier<Isa, Code::BF16, Operand::F32>(set);
  add_plain_multiplier<Isa, Code::F16, Operand::F32>(set);
  add_plain_multiplier<Isa, Code::F32, Operand::F32>(set);
  set.load_row = Rows<Isa>::load;
  set.round_row = Rows<Isa>::round;
  set.store = Rows<Isa>::store;
  set.activate_row = activate_row<Isa>;
  set.read_memory = read_memory<Isa>;
  set.spin_floats = spin<Isa, Operand::F32>;
}

/// What bf16 dot products add to a path.
template <class Isa>
void add_bf16_kernels(KernelSet& set) {
  // Its tables take registers, and its look-ups hide only behind the products of many tokens.
  add_multiplier<Isa, Code::E4M3, Operand::BF16, E4m3ToBf16<Isa>, kMostNarrowTileTokens, 4>(set);
  add_plain_multiplier<Isa, Code::BF16, Operand::BF16>(set);
  add_prescaled_multiplier<Isa, Code::Int4, Int4Values<Isa>, Prescaling::Rounded>(set);
  add_prescaled_multiplier<Isa, Code::E2M1, E2m1Values<Isa>, Prescaling::Exact>(set);
  set.spin_floats = spin<Isa, Operand::BF16>;
}

}  // namespace sprat::cpu
