#include "sprat/expert.h"

#include <algorithm>
#include <numeric>

#include "core/moe_checks.h"

namespace sprat {
namespace {

/// Inputs that share a scale are neighbours, so their order is part of the function.
bool rounds_inputs_in_groups(const Weight& weight) {
  const InputFormat& input = weight.scheme().input;
  return input.is_quantized() && input.scaling == InputFormat::Scaling::PerGroup;
}

std::vector<float> values_at(const std::vector<float>& bias, std::span<const int32_t> rows) {
  std::vector<float> values(bias.empty() ? 0 : rows.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = bias[rows[i]];
  return values;
}

}  // namespace

Expert Expert::slice(Range intermediate) const {
  check_expert(*this);
  const Range hidden{0, up.columns()};
  // Nothing outside an expert sees the order of its intermediate values, so down's may be chosen.
  std::vector<int32_t> order = down.group_order();
  const bool folds = !std::ranges::is_sorted(order) && !rounds_inputs_in_groups(down);
  if (!folds) std::iota(order.begin(), order.end(), 0);

  const Weight columns = (folds ? down.in_group_order() : down).slice(hidden, intermediate);
  const auto rows = std::span(order).subspan(intermediate.begin, intermediate.size());
  const auto rows_of = [&](const Weight& weight) {
    return folds ? weight.select_rows(rows) : weight.slice(intermediate, hidden);
  };
  return {.gate = gate ? std::optional(rows_of(*gate)) : std::nullopt,
          .up = rows_of(up),
          .down = columns,
          .gate_bias = values_at(gate_bias, rows),
          .up_bias = values_at(up_bias, rows),
          .down_bias = intermediate.begin == 0 ? down_bias : std::vector<float>{}};
}

}  // namespace sprat
