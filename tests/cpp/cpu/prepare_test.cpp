#include <gtest/gtest.h>

#include "core/text.h"
#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

using Prepare = OnEachPath;
SPRAT_ON_PATHS(Prepare, cpu_paths());

TEST_P(Prepare, WideKeepsSmallInputsBesideOutliers) {
  Dice dice(3);
  const Weight weight = identity_weight(dice, {.code = Code::Int4}, 256, false);
  const Linear layer(weight, {.activations = Activations::Wide});
  for (const float factor : {1.0F, 30.0F, 100.0F, 300.0F, 1e3F, 1e4F, 1e6F}) {
    const std::vector<int64_t> outliers = spread_columns(dice, 256, 128);
    const Matrix x = random_input(dice, DType::F32, 64, 256,
                                  {.outlier_columns = outliers, .outlier_factor = factor});
    std::vector<float> expected = x.values();
    std::vector<float> actual = run(layer, x).values();
    for (int64_t token = 0; token < x.rows; ++token) {
      for (const int64_t k : outliers) expected[token * 256 + k] = actual[token * 256 + k] = 0;
    }
    const std::vector<float> as_bf16 = Matrix(DType::BF16, 256, expected).values();
    EXPECT_LE(relative_error(actual, expected), relative_error(as_bf16, expected)) << factor;
  }
}

TEST_P(Prepare, ConvertsEverySixteenBitValueBothWays) {
  Dice dice(4);
  const Linear layer(identity_weight(dice, schemes::kFp32, 64, false));
  for (const DType dtype : {DType::F16, DType::BF16}) {
    Matrix x(dtype, 1024, 64);
    for (uint32_t code = 0; code < 65536; ++code) {
      const auto stored = static_cast<uint16_t>(code);
      float value = 0;
      to_floats(&stored, dtype, 1, &value);
      x.set(code / 64, code % 64, std::isfinite(value) ? value : 0);
    }
    EXPECT_EQ(run(layer, x).values(), x.values()) << to_string(dtype);
  }
}

}  // namespace
}  // namespace sprat::test
