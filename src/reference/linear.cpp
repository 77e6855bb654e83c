#include <algorithm>
#include <cmath>
#include <limits>

#include "core/convert.h"
#include "core/input_rounding.h"
#include "core/text.h"
#include "sprat/reference.h"

namespace sprat::reference {
namespace {

/// Only this many rows per thread are ever dense.
constexpr int64_t kRowsPerTask = 16;

void check_arguments(const Weight& weight, const ConstMatrixView& x, Activations activations,
                     std::span<const float> bias) {
  if (activations != Activations::Wide && activations != Activations::Declared) {
    fail("{}: the reference has no '{}' activations; use wide or declared", weight.name(),
         to_string(activations));
  }
  if (x.device.is_cuda() || !is_activation_type(x.dtype)) {
    fail("{}: the input is {} on {}, needed float32, float16 or bfloat16 on the cpu", weight.name(),
         to_string(x.dtype), to_string(x.device));
  }
  if (x.rows < 0 || x.columns != weight.columns()) {
    fail("{}: the input is [{}, {}], needed {} features", weight.name(), x.rows, x.columns,
         weight.columns());
  }
  if (x.rows > 0 && x.data == nullptr) fail("{}: the input is null", weight.name());
  if (!bias.empty() && std::ssize(bias) != weight.rows()) {
    fail("{}: the bias has {} values, needed {}", weight.name(), bias.size(), weight.rows());
  }
}

/// Rounds inputs that share a scale.
void round_group(const InputFormat& format, std::span<double> inputs) {
  const auto [lowest, highest] = std::ranges::minmax(inputs);
  const InputGrid grid = input_grid(format, std::min(static_cast<float>(lowest), 0.0F),
                                    std::max(static_cast<float>(highest), 0.0F));
  for (double& input : inputs) {
    input = double{round_input(format.type, grid, static_cast<float>(input))} * grid.scale;
  }
}

void round_token(const InputFormat& format, std::span<double> token) {
  if (!std::ranges::all_of(token, [](double input) { return std::isfinite(input); })) {
    std::ranges::fill(token, std::numeric_limits<double>::quiet_NaN());
    return;
  }
  const bool grouped = format.scaling == InputFormat::Scaling::PerGroup;
  const size_t group_size = grouped ? format.group_size : token.size();
  for (size_t first = 0; first < token.size(); first += group_size) {
    round_group(format, token.subspan(first, std::min(group_size, token.size() - first)));
  }
}

/// The values that the weight multiplies, row-major.
std::vector<double> prepared_input(const Weight& weight, const ConstMatrixView& x, bool declared) {
  const std::span<const float> factors = weight.input_scales();
  std::vector<double> inputs(x.rows * x.columns);
  std::vector<float> row(x.columns);
  for (int64_t token = 0; token < x.rows; ++token) {
    to_floats(static_cast<const std::byte*>(x.data) + token * x.row_stride * size_of(x.dtype),
              x.dtype, x.columns, row.data());
    for (size_t k = 0; k < factors.size(); ++k) row[k] *= factors[k];
    const std::span<double> prepared(&inputs[token * x.columns], x.columns);
    std::ranges::copy(row, prepared.begin());
    if (declared && weight.scheme().input.is_quantized()) {
      round_token(weight.scheme().input, prepared);
    }
  }
  return inputs;
}

double dot(const double* inputs, const float* weights, int64_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(8)
  for (int64_t k = 0; k < count; ++k) sum += inputs[k] * weights[k];
  return sum;
}

}  // namespace

std::vector<double> linear(const Weight& weight, const ConstMatrixView& x, Activations activations,
                           std::span<const float> bias) {
  check_arguments(weight, x, activations, bias);
  const std::vector<double> inputs =
      prepared_input(weight, x, activations == Activations::Declared);
  const int64_t rows = weight.rows();
  const int64_t columns = weight.columns();
  std::vector<double> y(x.rows * rows);
  openmp_executor().run(ceil_div(rows, kRowsPerTask), [&](int64_t task) {
    const Range band{task * kRowsPerTask, std::min((task + 1) * kRowsPerTask, rows)};
    const std::vector<float> dense = weight.slice(band, {0, columns}).dequantize();
    for (int64_t token = 0; token < x.rows; ++token) {
      for (int64_t row = band.begin; row < band.end; ++row) {
        y[token * rows + row] =
            dot(&inputs[token * columns], &dense[(row - band.begin) * columns], columns) +
            (bias.empty() ? 0 : bias[row]);
      }
    }
  });
  return y;
}

}  // namespace sprat::reference
