#include "cpu/method.h"

#include <algorithm>
#include <array>
#include <limits>
#include <tuple>

#include "core/text.h"

namespace sprat::cpu {
namespace {

/// Up to this many tokens, memory sets the pace even for 16-bit inputs, so rounding gains nothing.
int64_t memory_bound_tokens(Code code) { return bits_of(code) / 2; }

bool has_integer_operands(Code code) { return is_integer(code) || code == Code::E2M1; }

/// The longest span in which all inputs share a declared scale, or 0 if there is none.
int declared_span(const PackedWeight& weight) {
  const InputFormat& format = weight.input_format;
  if (format.scaling != InputFormat::Scaling::PerGroup ||
      format.group_size >= weight.input_columns) {
    return kEndlessRun;
  }
  const int power_of_two = format.group_size & -format.group_size;
  return weight.source_columns.empty() && power_of_two >= kShortestRun ? power_of_two : 0;
}

/// Whether 8-bit products can take the declared codes as they are.
bool declares_bytes(const PackedWeight& weight) {
  const InputFormat& format = weight.input_format;
  return has_integer_operands(weight.layout.code) && format.type == InputFormat::Type::Int8 &&
         !format.asymmetric && declared_span(weight) != 0;
}

const Multiplier& multiplier_of(const KernelSet& kernels, Code code, Operand operand) {
  return kernels.multipliers[static_cast<int>(code)][static_cast<int>(operand)];
}

/// Whether to scale the weights of short runs, once, instead of each token's sums. The shorter the
/// run, the fewer tokens it takes to pay. Weights are rounded only to the input's own type.
bool scales_weights(const Layout& layout, int64_t tokens, DType dtype) {
  const DType scale_type = layout.header.scale_type;
  const bool is_exact =
      layout.code == Code::E2M1 && (scale_type == DType::E4M3 || scale_type == DType::E8M0);
  return layout.run_length <= 2 * kShortestRun && tokens >= layout.run_length * 3 / 2 &&
         (is_exact || dtype == DType::BF16);
}

Operand choose_operand(const KernelSet& kernels, const PackedWeight& weight,
                       Activations activations, int64_t tokens, DType dtype) {
  const Code code = weight.layout.code;
  const auto prefer = [&](bool wanted, Operand narrow, Operand otherwise) {
    return wanted && multiplier_of(kernels, code, narrow).encode != nullptr ? narrow : otherwise;
  };
  if (has_integer_operands(code)) {
    if (activations == Activations::Wide) {
      return prefer(scales_weights(weight.layout, tokens, dtype), Operand::BF16, Operand::Int16);
    }
    return prefer(activations == Activations::Int8 || declares_bytes(weight), Operand::Int8,
                  Operand::Int16);
  }
  // An unquantized layer never rounds its input.
  const bool is_exact =
      dtype == DType::BF16 && weight.input_scales.empty() && activations == Activations::Wide;
  return prefer(is_exact || !is_plain(code), Operand::BF16, Operand::F32);
}

Encoding choose_encoding(const PackedWeight& weight, Activations activations, Operand operand) {
  if (activations == Activations::Int8) return Encoding::Int8;
  const bool integers = operand == Operand::Int8 || operand == Operand::Int16;
  const bool holds_codes =
      integers ? weight.input_format.type == InputFormat::Type::Int8 : operand == Operand::BF16;
  if (activations == Activations::Declared && holds_codes && declared_span(weight) != 0) {
    return Encoding::Codes;
  }
  return integers ? Encoding::Wide : Encoding::Float;
}

}  // namespace

int64_t least_declared_tokens(const PackedWeight& weight) {
  return declares_bytes(weight) ? memory_bound_tokens(weight.layout.code) + 1
                                : std::numeric_limits<int64_t>::max();
}

Activations choose_activations(const PackedWeight& weight, Activations requested, int64_t tokens) {
  using enum Activations;
  const Code code = weight.layout.code;
  if (requested == Wide || (requested == Int8 && has_integer_operands(code))) return requested;
  if (requested == Declared) return weight.input_format.is_quantized() ? Declared : Wide;
  return tokens >= least_declared_tokens(weight) ? Declared : Wide;
}

Method choose_method(const KernelSet& kernels, const PackedWeight& weight, Activations activations,
                     int64_t tokens, DType dtype) {
  const Layout& layout = weight.layout;
  const Operand operand = choose_operand(kernels, weight, activations, tokens, dtype);
  const Multiplier& multiplier = multiplier_of(kernels, layout.code, operand);
  InputPlan input{
      .encoding = choose_encoding(weight, activations, operand),
      .block = chunk_columns(operand),
      .zero = layout.header.has_zeros ? 1 : multiplier.zero,
      .interleave = !is_plain(layout.code),
      .columns = layout.columns,
      .source_columns = weight.source_columns.empty() ? nullptr : weight.source_columns.data()};
  if (input.encoding == Encoding::Int8) input.block = std::min(layout.run_length, kLongestRun);
  if (input.encoding == Encoding::Codes) {
    const int span = declared_span(weight);
    input.block = std::min(input.block, span);
    input.group_size = span == kEndlessRun ? kEndlessRun : weight.input_format.group_size;
  }
  input.span = std::min(input.block, multiplier.longest_span);
  if (!multiplier.expand_scales) input.span = std::min(input.span, layout.run_length);
  return {activations, operand, &kernels, &multiplier, input};
}

bool want_same_input(const PackedWeight& a, const PackedWeight& b, bool declared) {
  const auto traits = [](const PackedWeight& weight) {
    const Layout& layout = weight.layout;
    return std::tie(layout.code, layout.header.scale_type, layout.header.has_zeros,
                    layout.run_length, layout.columns, weight.input_columns, weight.input_scales,
                    weight.source_columns);
  };
  return traits(a) == traits(b) && (!declared || a.input_format == b.input_format);
}

std::string describe_product(const PackedWeight& weight, const Method& method) {
  constexpr std::array<std::string_view, kOperandCount> kNames = {"int8", "int16", "bf16", "fp32"};
  return text("{} x {}", to_string(weight.layout.code),
              kNames[static_cast<size_t>(method.operand)]);
}

}  // namespace sprat::cpu
