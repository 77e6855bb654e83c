#include <gtest/gtest.h>

#include "core/text.h"
#include "support/cpu_layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

using Prepare = OnEachPath;
SPRAT_ON_EACH_PATH(Prepare);

/// A weight whose outputs are its prepared inputs. Its groups only make the packer reorder columns.
Weight identity_weight(Dice& dice, const Scheme& scheme, int64_t size, bool input_scales) {
  StoredWeight stored =
      random_stored_weight(dice, scheme, size, size, {.input_scales = input_scales});
  if (scheme.code == Code::F32) {
    stored.codes =
        row_major_codes(tensor_of(DType::F32, {size, size}, identity(DType::F32, size).values()),
                        {.bits = 32, .row_bytes = 4 * size});
    return Weight(stored);
  }
  std::vector<uint8_t> codes(size * size, midpoint(scheme.code));
  for (int64_t i = 0; i < size; ++i) {
    codes[i * size + i] += scheme.code == Code::E4M3 ? float_to_e4m3(1) : 1;
  }
  stored.codes = byte_codes(codes, size);
  Tensor& scales = stored.scales.tensor;
  scales = tensor_of(scales.dtype, scales.shape, std::vector(scales.elements(), 1.0F));
  return Weight(stored);
}

void expect_declared_bits(Dice& dice, const Scheme& scheme) {
  const int64_t size = dice.roll(1, 300);
  const Range cut = dice.flip() ? dice.range(size) : Range{0, size};
  const Weight weight = identity_weight(dice, scheme, size, dice.flip()).slice(cut, cut);
  const Matrix x = random_input(dice, DType::F32, dice.roll(1, 9), cut.size());
  const std::vector<double> expected = reference::linear(weight, x.view(), Activations::Declared);
  ASSERT_EQ(run(Linear(weight, {.activations = Activations::Declared}), x).values(),
            std::vector<float>(expected.begin(), expected.end()))
      << text("{} with inputs {}", to_string(scheme), to_string(scheme.input));
}

TEST_P(Prepare, RoundsAsDeclaredBitForBit) {
  Dice dice(1);
  for (int round = 0; round < 300; ++round) {
    expect_declared_bits(dice, {.code = Code::F32, .input = any_input_format(dice)});
  }
}

TEST_P(Prepare, KeepsDeclaredCodesExactInNarrowOperands) {
  Dice dice(2);
  for (int round = 0; round < 300; ++round) {
    Scheme scheme{.code = dice.pick({Code::Int4, Code::Int8, Code::E4M3}),
                  .group_size = dice.pick({0, 32, 128}),
                  .input = any_input_format(dice)};
    if (scheme.code != Code::E4M3 && scheme.input.type != InputFormat::Type::Int8) continue;
    if (scheme.input.scaling == InputFormat::Scaling::PerGroup) {
      // Declared groups and runs then line up, wherever the cut is.
      scheme.group_size = 0;
      scheme.input.group_size = dice.pick({16, 48, 128});
    }
    scheme.act_order = dice.flip();
    expect_declared_bits(dice, scheme);
  }
}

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
    EXPECT_LT(relative_error(actual, expected), relative_error(as_bf16, expected)) << factor;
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
