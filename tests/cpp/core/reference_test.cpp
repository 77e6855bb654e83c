#include "sprat/reference.h"

#include <gmock/gmock.h>

#include "core/expect_error.h"
#include "core/sample_weight.h"

namespace sprat::core_test {
namespace {

/// Its product with an input is the input as the weight saw it.
Weight identity_weight(int64_t size, InputFormat input, std::vector<float> input_scales = {}) {
  std::vector<float> ones(size * size);
  for (int64_t i = 0; i < size; ++i) ones[i * size + i] = 1;
  StoredWeight stored;
  stored.name = "identity";
  stored.rows = stored.columns = size;
  stored.scheme = {.code = Code::F32, .input = input};
  stored.codes = row_major_codes(Tensor::owning(DType::F32, {size, size}, ones),
                                 {.bits = 32, .row_bytes = 4 * size});
  stored.input_scales = std::move(input_scales);
  return Weight(stored);
}

TEST(Reference, MultipliesStridedInputAndAddsTheBias) {
  constexpr int64_t kRows = 37;
  constexpr int64_t kColumns = 50;
  constexpr int64_t kStride = 53;
  Dice dice(4);
  const Sample sample =
      sample_weight(dice, kRows, kColumns, {.code = Code::Int4, .group_size = 16});
  std::vector<uint16_t> x(3 * kStride);
  std::ranges::generate(x, [&] { return float_to_f16(static_cast<float>(dice.roll(-9, 9))); });
  std::vector<float> bias(kRows);
  std::ranges::generate(bias, [&] { return dice.roll(-9, 9); });

  std::vector<double> expected;
  for (int64_t token = 0; token < 3; ++token) {
    for (int64_t n = 0; n < kRows; ++n) {
      expected.push_back(bias[n]);
      for (int64_t k = 0; k < kColumns; ++k) {
        expected.back() +=
            double{f16_to_float(x[token * kStride + k])} * sample.dense[n * kColumns + k];
      }
    }
  }
  const ConstMatrixView view{x.data(), DType::F16, 3, kColumns, Device::cpu(), kStride};
  EXPECT_EQ(reference::linear(Weight(sample.stored), view, Activations::Wide, bias), expected);
}

TEST(Reference, ScalesThenRoundsInGroupsThatStartWithTheSlice) {
  const InputFormat format{
      .type = InputFormat::Type::Int8, .scaling = InputFormat::Scaling::PerGroup, .group_size = 2};
  const Weight weight = identity_weight(4, format, {9, 2, 1, 1}).slice({1, 4}, {1, 4});
  const std::vector<float> x{127, 5, 31.75};
  const ConstMatrixView view{x.data(), DType::F32, 1, 3};
  EXPECT_THAT(reference::linear(weight, view), ::testing::ElementsAre(254, 5, 31.75));
  EXPECT_THAT(reference::linear(weight, view, Activations::Declared),
              ::testing::ElementsAre(254, 4, 31.75));
}

TEST(Reference, KeepsANonFiniteInputInItsToken) {
  const Weight weight = identity_weight(
      2, {.type = InputFormat::Type::E4M3, .scaling = InputFormat::Scaling::Static});
  const std::vector<float> x{1, INFINITY, 2, 3};
  EXPECT_THAT(reference::linear(weight, {x.data(), DType::F32, 2, 2}, Activations::Declared),
              ::testing::ElementsAre(::testing::IsNan(), ::testing::IsNan(), 2, 3));
}

TEST(Reference, RefusesWhatItCannotDefine) {
  const Weight weight = identity_weight(2, {});
  const std::vector<float> values(3);
  const ConstMatrixView x{values.data(), DType::F32, 1, 2};
  EXPECT_ERROR(reference::linear(weight, x, Activations::Auto), "'auto'");
  EXPECT_ERROR(reference::linear(weight, x, Activations::Int8), "'int8'");
  EXPECT_ERROR(reference::linear(weight, x, Activations::Wide, values), "bias has 3 values");
  EXPECT_ERROR(reference::linear(weight, {values.data(), DType::F32, 1, 3}), "needed 2 features");
  EXPECT_ERROR(reference::linear(weight, {values.data(), DType::I32, 1, 2}), "int32");
  EXPECT_ERROR(reference::linear(weight, {values.data(), DType::F32, 1, 2, Device::cuda()}),
               "cuda:0");
}

}  // namespace
}  // namespace sprat::core_test
