// tests/python/test_quantize_producer.py compares every scheme with compressed-tensors itself.

#include "sprat/quantize.h"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <random>

#include "core/convert.h"
#include "core/expect_error.h"

namespace sprat {
namespace {

struct Case {
  const char* scheme;
  double error;  ///< A bound on the relative L2 error for normally distributed values.
};

constexpr std::array<Case, 12> kCases{{{"int2-g16", 0.45},
                                       {"int3-g48", 0.23},
                                       {"int4-g128", 0.125},
                                       {"int8-g32", 0.008},
                                       {"w8a8", 0.01},
                                       {"fp8", 0.03},
                                       {"fp8-weight-only", 0.03},
                                       {"fp8-g128", 0.03},
                                       {"fp8-block", 0.03},
                                       {"w4afp8", 0.125},
                                       {"nvfp4", 0.11},
                                       {"mxfp4", 0.13}}};
constexpr std::array kTypes{DType::F32, DType::F16, DType::BF16};

Tensor matrix_of(const std::vector<float>& values, int64_t columns, DType dtype = DType::F32) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  from_floats(values.data(), std::ssize(values), dtype, bytes.data());
  return Tensor::owning(dtype, {std::ssize(values) / columns, columns}, std::move(bytes));
}

std::vector<float> normal_values(int64_t count, float deviation) {
  std::mt19937 engine(count);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(engine);
  return values;
}

double relative_error(const std::vector<float>& found, const std::vector<float>& expected) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(double{found[i]} - expected[i], 2);
    norm += std::pow(double{expected[i]}, 2);
  }
  return std::sqrt(error / norm);
}

TEST(Quantize, NamesRoundTrip) {
  for (const Case& each : kCases) {
    EXPECT_EQ(to_string(parse_scheme(each.scheme)), each.scheme);
    EXPECT_EQ(to_string(quantize(matrix_of({1}, 1), each.scheme).scheme()), each.scheme);
  }
  for (const char* name : {"", "int4", "int4-g", "int4-g0", "int4-g24", "int4-g-16", "int4-g016",
                           "int5-g128", "int4-g128-asym", "int4-g99999999999999999984", "FP8"}) {
    EXPECT_ERROR(parse_scheme(name), "unknown scheme '" + std::string(name) + "'");
  }
}

TEST(Quantize, RoundsWorkedExamples) {
  const auto rounded = [](const char* scheme, const std::vector<float>& row) {
    return quantize(matrix_of(row, std::ssize(row)), scheme).dequantize();
  };
  using ::testing::ElementsAre;
  EXPECT_THAT(rounded("int4-g16", {15, -15, 1, 3, 5, -5.5}), ElementsAre(14, -16, 0, 4, 4, -6));
  EXPECT_THAT(rounded("int2-g16", {3, -3, 1, -1.5}), ElementsAre(2, -4, 0, -2));
  EXPECT_THAT(rounded("w8a8", {-127.5, 127.5, 2.5}), ElementsAre(-128, 127, 2));
  EXPECT_THAT(rounded("fp8", {896, 34, 38}), ElementsAre(896, 32, 40));
  EXPECT_THAT(rounded("nvfp4", {21, 8.75, -1}), ElementsAre(21, 7, -1.75));
  EXPECT_THAT(rounded("mxfp4", {6.9F, 2.5, 0.75}), ElementsAre(6, 2, 1));
  EXPECT_THAT(rounded("mxfp4", {7, 2.5, 0.75}), ElementsAre(8, 2, 1));
}

TEST(Quantize, IsAsCloseAsItsCodesAllow) {
  for (const Case& each : kCases) {
    for (const DType dtype : kTypes) {
      // The smaller weights overflow NVFP4's multiplier in fp16.
      for (const float deviation : {0.002F, 3.0F}) {
        const Tensor matrix = matrix_of(normal_values(131 * 301, deviation), 301, dtype);
        EXPECT_LT(relative_error(quantize(matrix, each.scheme).dequantize(), matrix.to_floats()),
                  each.error)
            << each.scheme << " " << to_string(dtype) << " " << deviation;
      }
    }
  }
}

TEST(Quantize, TreatsARaggedShapeAsIfPaddedWithZeros) {
  constexpr int64_t kPadded = 384;
  for (const auto& [rows, columns] : {std::pair<int64_t, int64_t>{1, 1}, {3, 17}, {129, 259}}) {
    const std::vector<float> values = normal_values(rows * columns, 1);
    std::vector<float> padded(kPadded * kPadded);
    for (int64_t i = 0; i < rows * columns; ++i) {
      padded[i / columns * kPadded + i % columns] = values[i];
    }
    for (const Case& each : kCases) {
      const Weight whole = quantize(matrix_of(padded, kPadded), each.scheme);
      EXPECT_EQ(quantize(matrix_of(values, columns), each.scheme).dequantize(),
                whole.slice({0, rows}, {0, columns}).dequantize())
          << each.scheme;
    }
  }
}

TEST(Quantize, KeepsZerosZeroAndTinyValuesTiny) {
  for (const Case& each : kCases) {
    for (const DType dtype : kTypes) {
      for (const float value : {0.0F, 1e-7F, 1e-36F, 1e-40F}) {
        const Tensor matrix = matrix_of(std::vector(40, value), 20, dtype);
        EXPECT_THAT(quantize(matrix, each.scheme).dequantize(),
                    ::testing::Each(::testing::FloatNear(value, value)))
            << each.scheme << " " << to_string(dtype);
      }
    }
  }
}

TEST(Quantize, StoresCodesPacked) {
  const Tensor matrix = matrix_of(normal_values(128 * 256, 1), 256, DType::BF16);
  EXPECT_EQ(quantize(matrix, "int3-g128").nbytes(), 128 * (96 + 2 * 2));
  EXPECT_EQ(quantize(matrix, "fp8-block").nbytes(), 128 * 256 + 2 * 2);
  EXPECT_EQ(quantize(matrix, "nvfp4").nbytes(), 128 * (128 + 16) + 4);
  EXPECT_EQ(quantize(matrix, "mxfp4").nbytes(), 128 * (128 + 8));
}

TEST(Quantize, NamesAValueThatIsNotFinite) {
  for (const Case& each : kCases) {
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      std::vector<float> values(40 * 200, 1);
      values[33 * 200 + 150] = bad;
      Tensor matrix = matrix_of(values, 200, DType::BF16);
      matrix.name = "mlp.up";
      EXPECT_ERROR(quantize(matrix, each.scheme), "mlp.up: the value at row 33, column 150 is");
    }
  }
}

TEST(Quantize, RefusesWhatIsNotAFloatMatrix) {
  const std::vector<int32_t> words(4);
  EXPECT_ERROR(quantize(Tensor::owning(DType::I32, {2, 2}, words), "fp8"), "found int32 [2, 2]");
  EXPECT_ERROR(quantize(Tensor::owning(DType::F32, {4}, words), "fp8"), "needed a matrix");
  EXPECT_ERROR(quantize(Tensor::owning(DType::F32, {0, 4}, words), "fp8"), "[0, 4]");
}

}  // namespace
}  // namespace sprat
