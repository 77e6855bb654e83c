#include "tools/damage.h"

#include <algorithm>
#include <cmath>

#include "core/convert.h"
#include "core/text.h"
#include "quantize/rows.h"
#include "tools/pacer.h"

namespace sprat::tools {
namespace {

constexpr int64_t kCheckedAtOnce = int64_t{1} << 14;
/// An E8M0 scale has no zero: a byte of 0 stands for 2^-127.
constexpr float kAsGoodAsZero = 0x1p-117F;

bool may_be_zero(const Weight& weight, Role role) {
  if (!is_plain(weight.scheme().code)) return false;
  return role == Role::Table ? !is_embedding(weight.name())
                             : role == Role::Router || role == Role::Narrow;
}

}  // namespace

void check_values(const Tensor& tensor, Range elements) {
  if (!is_convertible(tensor.dtype)) return;
  const std::string_view leaf = checkpoint::leaf_of(tensor.name);
  const bool may_be_infinite = leaf != "weight" && leaf != "bias";
  std::vector<float> values;
  for (int64_t first = elements.begin; first < elements.end; first += kCheckedAtOnce) {
    values.resize(std::min(kCheckedAtOnce, elements.end - first));
    to_floats(tensor.data + first * size_of(tensor.dtype), tensor.dtype, std::ssize(values),
              values.data());
    if (std::isfinite(larger_magnitude(0, values))) continue;
    const auto bad = std::ranges::find_if(values, [&](float value) {
      return may_be_infinite ? std::isnan(value) : !std::isfinite(value);
    });
    if (bad == values.end()) continue;
    fail("{}: element {} is {}", tensor.name, first + (bad - values.begin()), *bad);
  }
}

void check_is_filled(const Weight& weight, Role role) {
  if (may_be_zero(weight, role)) return;
  std::vector<float> values;
  for (int64_t first = 0; first < weight.rows(); first += kLeastBandRows) {
    const Range rows{first, std::min(first + kLeastBandRows, weight.rows())};
    values.resize(rows.size() * weight.columns());
    weight.slice(rows, {0, weight.columns()}).dequantize(values, serial_executor());
    const float largest = larger_magnitude(0, values);
    if (std::isnan(largest) || largest > kAsGoodAsZero) return;
  }
  fail("{}: all its {} are zero, as after an interrupted download", weight.name(),
       is_plain(weight.scheme().code) ? "weights" : "scales or codes");
}

}  // namespace sprat::tools
