#include "cpu/method.h"

#include <algorithm>
#include <array>
#include <bit>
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

/// Weights are rounded only to the input's own type.
bool may_prescale(const Layout& layout, Prescaling prescaling, DType dtype) {
  if (layout.header.scale_bytes == 0) return false;
  const DType scale_type = layout.header.scale_type;
  const bool is_exact =
      scale_type == DType::E8M0 || (scale_type == DType::E4M3 && layout.code == Code::E2M1);
  return is_exact || (prescaling == Prescaling::Rounded && dtype == DType::BF16);
}

/// Whether a multiplier keeps the accuracy that a call is owed.
bool may_use(const Multiplier& multiplier, const PackedWeight& weight, Activations activations,
             DType dtype) {
  if (multiplier.encode == nullptr) return false;
  const bool is_declared = activations == Activations::Declared;
  if (multiplier.operand == Operand::Int8) {
    return activations == Activations::Int8 || (is_declared && declares_bytes(weight));
  }
  if (multiplier.prescaling != Prescaling::None) {
    return may_prescale(weight.layout, multiplier.prescaling, dtype);
  }
  // An unquantized layer never rounds its input.
  return multiplier.operand != Operand::BF16 || !is_plain(weight.layout.code) ||
         (dtype == DType::BF16 && weight.input_scales.empty() && !is_declared);
}

Encoding choose_encoding(const PackedWeight& weight, Activations activations, Operand operand) {
  const bool integers = operand == Operand::Int8 || operand == Operand::Int16;
  if (activations == Activations::Int8 && integers) return Encoding::Int8;
  const bool holds_codes =
      integers ? weight.input_format.type == InputFormat::Type::Int8 : operand == Operand::BF16;
  if (activations == Activations::Declared && holds_codes && declared_span(weight) != 0) {
    return Encoding::Codes;
  }
  return integers ? Encoding::Wide : Encoding::Float;
}

/// Sums start from the zero point's offset and may wrap meanwhile, so only their end must fit.
int longest_byte_span(const Layout& layout, const Multiplier& multiplier, Encoding encoding) {
  const int64_t weight = layout.header.has_zeros ? multiplier.largest_operand : multiplier.zero;
  const int64_t input = encoding == Encoding::Int8 ? 127 : 128;
  const int64_t columns = int64_t{multiplier.byte_columns} * 128 / (weight * input);
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(columns)));
}

InputPlan plan_input(const PackedWeight& weight, Activations activations,
                     const Multiplier& multiplier) {
  const Layout& layout = weight.layout;
  InputPlan input{
      .encoding = choose_encoding(weight, activations, multiplier.operand),
      .span = multiplier.longest_span,
      .block = chunk_columns(multiplier.operand),
      .zero = layout.header.has_zeros ? 1 : multiplier.zero,
      .interleave = !is_plain(layout.code),
      .columns = layout.columns,
      .source_columns = weight.source_columns.empty() ? nullptr : weight.source_columns.data()};
  int one_scale = kEndlessRun;
  if (input.encoding == Encoding::Int8) one_scale = std::min(layout.run_length, kLongestRun);
  if (input.encoding == Encoding::Codes) {
    one_scale = declared_span(weight);
    input.group_size = one_scale == kEndlessRun ? kEndlessRun : weight.input_format.group_size;
  }
  input.block = std::min(input.block, one_scale);
  input.span = std::min(input.span, one_scale);
  if (multiplier.operand == Operand::Int8) {
    input.span = std::min(input.span, longest_byte_span(layout, multiplier, input.encoding));
  }
  if (multiplier.prescaling == Prescaling::None)
    input.span = std::min(input.span, layout.run_length);
  return input;
}

/// For one column of a panel.
float cost_of(const Cost& cost, int span, int64_t tokens) {
  return cost.decode +
         static_cast<float>(tokens) * (cost.product + cost.span / static_cast<float>(span));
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
  Method best;
  float least = std::numeric_limits<float>::infinity();
  const auto consider = [&](const Multiplier& multiplier) {
    if (!may_use(multiplier, weight, activations, dtype)) return;
    const InputPlan input = plan_input(weight, activations, multiplier);
    if (multiplier.scales_chunks && input.block < chunk_columns(multiplier.operand)) return;
    const float cost = cost_of(multiplier.cost, input.span, tokens);
    if (cost >= least) return;
    least = cost;
    best = {activations, multiplier.operand, &kernels, &multiplier, input};
  };
  const auto code = static_cast<int>(weight.layout.code);
  std::ranges::for_each(kernels.multipliers[code], consider);
  std::ranges::for_each(kernels.variants[code], consider);
  return best;
}

Method widest_method(const KernelSet& kernels, const PackedWeight& weight) {
  const Code code = weight.layout.code;
  const Operand operand = has_integer_operands(code) ? Operand::Int16 : Operand::F32;
  const Multiplier& multiplier =
      kernels.multipliers[static_cast<int>(code)][static_cast<int>(operand)];
  return {Activations::Wide, operand, &kernels, &multiplier,
          plan_input(weight, Activations::Wide, multiplier)};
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
  return text("{} x {}{}", to_string(weight.layout.code),
              kNames[static_cast<size_t>(method.operand)],
              method.multiplier->matrix == nullptr ? "" : " matrices");
}

}  // namespace sprat::cpu
