#include "tools/applied_values.h"

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "quantize/rows.h"
#include "tools/pacer.h"

namespace sprat::tools {

std::vector<float> AppliedMatrix::read(Range band) const {
  const Range part_rows = transposed ? Range{0, weight.rows()} : band;
  const Range part_columns = transposed ? band : Range{0, weight.columns()};
  const Weight part = weight.slice(part_rows, part_columns);
  const int64_t width = part.columns();
  std::vector<float> values(part.rows() * width);
  part.dequantize(values, serial_executor());
  if (const std::span<const float> factors = part.input_scales(); !factors.empty()) {
    for (int64_t row = 0; row < part.rows(); ++row) {
      for (int64_t k = 0; k < width; ++k) values[row * width + k] *= factors[k];
    }
  }
  if (!std::isfinite(larger_magnitude(0, values))) {
    const auto bad = std::ranges::find_if_not(values, [](float v) { return std::isfinite(v); });
    const int64_t at = bad - values.begin();
    fail("{}: the weight at row {}, column {} is {}", weight.name(), part_rows.begin + at / width,
         part_columns.begin + at % width, *bad);
  }
  if (!transposed) return values;
  std::vector<float> turned(values.size());
  for (int64_t row = 0; row < part.rows(); ++row) {
    for (int64_t k = 0; k < width; ++k) turned[k * part.rows() + row] = values[row * width + k];
  }
  return turned;
}

}  // namespace sprat::tools
