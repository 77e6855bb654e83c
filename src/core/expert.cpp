#include "sprat/expert.h"

#include "core/moe_checks.h"

namespace sprat {
namespace {

std::vector<float> part_of(const std::vector<float>& bias, Range rows) {
  if (bias.empty()) return {};
  return {bias.begin() + rows.begin, bias.begin() + rows.end};
}

}  // namespace

Expert Expert::slice(Range intermediate) const {
  check_expert(*this);
  const Range hidden{0, up.columns()};
  Expert part{std::nullopt, up.slice(intermediate, hidden), down.slice(hidden, intermediate)};
  if (gate) part.gate = gate->slice(intermediate, hidden);
  part.gate_bias = part_of(gate_bias, intermediate);
  part.up_bias = part_of(up_bias, intermediate);
  if (intermediate.begin == 0) part.down_bias = down_bias;
  return part;
}

}  // namespace sprat
