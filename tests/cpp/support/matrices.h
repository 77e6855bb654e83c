#pragma once

// Inputs and outputs in host memory, and how far apart two results are.

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "core/convert.h"
#include "sprat/tensor.h"
#include "support/dice.h"

namespace sprat::test {

/// Every byte starts as `kPoison`, which reads as NaN in each floating-point type.
struct Matrix {
  static constexpr uint8_t kPoison = 0xFF;

  /// `gap` elements follow each row but the last.
  Matrix(DType dtype, int64_t rows, int64_t columns, int64_t gap = 0)
      : dtype(dtype),
        rows(rows),
        columns(columns),
        row_stride(columns + gap),
        bytes(rows == 0 ? 0 : (rows * row_stride - gap) * size_of(dtype), kPoison) {}

  Matrix(DType dtype, int64_t columns, std::span<const float> values, int64_t gap = 0)
      : Matrix(dtype, std::ssize(values) / columns, columns, gap) {
    for (int64_t row = 0; row < rows; ++row) {
      from_floats(&values[row * columns], columns, dtype, &bytes[offset(row, 0)]);
    }
  }

  int64_t offset(int64_t row, int64_t column) const {
    return (row * row_stride + column) * size_of(dtype);
  }
  void set(int64_t row, int64_t column, float value) {
    from_floats(&value, 1, dtype, &bytes[offset(row, column)]);
  }

  ConstMatrixView view() const {
    return {bytes.data(), dtype, rows, columns, Device::cpu(), row_stride};
  }
  MatrixView output() { return {bytes.data(), dtype, rows, columns, Device::cpu(), row_stride}; }

  /// A copy, with the same gaps.
  Matrix some_rows(Range range) const {
    Matrix part(dtype, range.size(), columns, row_stride - columns);
    if (range.size() > 0) {
      std::copy_n(&bytes[offset(range.begin, 0)], part.bytes.size(), part.bytes.begin());
    }
    return part;
  }

  /// Row-major, without the gaps.
  std::vector<float> values() const {
    std::vector<float> all(rows * columns);
    for (int64_t row = 0; row < rows; ++row) {
      to_floats(&bytes[offset(row, 0)], dtype, columns, &all[row * columns]);
    }
    return all;
  }

  DType dtype;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  std::vector<uint8_t> bytes;
};

inline std::vector<float> random_floats(Dice& dice, int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = dice.normal();
  return values;
}

struct InputOptions {
  int64_t gap = 0;  ///< Elements between rows.
  std::span<const int64_t> outlier_columns{};
  float outlier_factor = 1000;
};

/// Values of about 1, each token with a size of its own.
inline Matrix random_input(Dice& dice, DType dtype, int64_t tokens, int64_t columns,
                           const InputOptions& options = {}) {
  std::vector<float> values = random_floats(dice, tokens * columns);
  for (int64_t token = 0; token < tokens; ++token) {
    const std::span<float> row(&values[token * columns], columns);
    const float size = dice.uniform(0.5F, 1.5F);
    for (float& value : row) value *= size;
    for (const int64_t column : options.outlier_columns) row[column] *= options.outlier_factor;
  }
  return {dtype, columns, values, options.gap};
}

inline Matrix identity(DType dtype, int64_t size) {
  std::vector<float> values(size * size);
  for (int64_t i = 0; i < size; ++i) values[i * size + i] = 1;
  return {dtype, size, values};
}

/// One column at random from each `spacing` of them.
inline std::vector<int64_t> spread_columns(Dice& dice, int64_t columns, int64_t spacing) {
  std::vector<int64_t> chosen;
  for (int64_t first = 0; first + spacing <= columns; first += spacing) {
    chosen.push_back(first + dice.roll(0, spacing - 1));
  }
  return chosen;
}

template <class Values>
void add_to(std::vector<double>& sum, const Values& values) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += values.at(i);
}

/// Relative L2 error. It is infinite if the sizes differ or any value is NaN.
template <class Actual, class Expected>
double relative_error(const Actual& actual, const Expected& expected) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (actual.size() != expected.size()) return kInfinity;
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double difference = static_cast<double>(actual[i]) - expected[i];
    error += difference * difference;
    norm += static_cast<double>(expected[i]) * expected[i];
  }
  if (std::isnan(error)) return kInfinity;
  return error == 0 ? 0 : std::sqrt(error / norm);
}

/// The numerical contract's bound on a product with 256 outputs or more.
inline constexpr double kProductTolerance = 5e-3;
/// Rounding bell-shaped inputs to 8 bits, 128 at a time, costs about 7e-3.
inline constexpr double kInt8Tolerance = 1.2e-2;

}  // namespace sprat::test
