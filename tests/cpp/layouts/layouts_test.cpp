// tests/python/test_layouts.py compares each layout with what other projects' code gives.

#include "sprat/layouts.h"

#include <gmock/gmock.h>

#include "core/expect_error.h"
#include "core/sample_weight.h"

namespace sprat::layouts {
namespace {

using core_test::Dice;
using core_test::sample_weight;
using ::testing::ElementsAre;

Tensor filled(DType dtype, std::vector<int64_t> shape, uint8_t byte = 0) {
  const int64_t bytes = Tensor{"", dtype, shape, nullptr, {}}.nbytes();
  return Tensor::owning(dtype, std::move(shape), std::vector(bytes, byte));
}

Tensor floats(std::vector<int64_t> shape, std::vector<float> values) {
  return Tensor::owning(DType::F32, std::move(shape), std::move(values));
}

int word_at(const Tensor& tensor, int64_t index) {
  return load_unaligned<int32_t>(tensor.data + 4 * index);
}

uint8_t field_at(const Tensor& tensor, int64_t index, int bits) {
  return (word_at(tensor, index * bits / 32) >> (index * bits % 32)) & ((1 << bits) - 1);
}

/// Which value field `p` holds, from the tables in docs/layouts.md.
int64_t interleaved(int64_t p, int bits) {
  const std::vector<int> order =
      bits == 4 ? std::vector{0, 2, 4, 6, 1, 3, 5, 7} : std::vector{0, 2, 1, 3};
  return p - p % std::ssize(order) + order[p % std::ssize(order)];
}

/// The dense experts that a kernel would see, by the formulas in docs/layouts.md.
std::vector<float> decoded(const MarlinWeight& marlin, Code code, int64_t rows, int64_t columns) {
  const int bits = bits_of(code);
  const int64_t groups = marlin.scales.shape[1];
  const std::vector<float> permuted_scales = marlin.scales.to_floats();
  std::vector<float> scales(permuted_scales.size());
  std::vector<float> zeros(scales.size(), static_cast<float>(midpoint(code)));
  const auto grouped = [](int64_t p) { return p - p % 64 + 8 * (p % 8) + p % 64 / 8; };
  for (int64_t p = 0; p < std::ssize(scales); ++p) {
    const int64_t single = p - p % 32 + 8 * (p % 8 / 2) + 2 * (p % 32 / 8) + p % 2;
    scales[groups > 1 ? grouped(p) : single] = permuted_scales[p] / (code == Code::E4M3 ? 256 : 1);
    if (marlin.zeros) zeros[grouped(interleaved(p, bits))] = field_at(*marlin.zeros, p, bits);
  }
  std::vector<float> dense(marlin.codes.shape[0] * rows * columns);
  for (int64_t field = 0; field < std::ssize(dense); ++field) {
    const int64_t expert = field / (rows * columns);
    const int64_t p = field % (16 * rows);
    const int64_t u = interleaved(p % 1024, bits);
    const int64_t k =
        field % (rows * columns) / (16 * rows) * 16 + 2 * (u / 32 % 4) + u % 2 + 8 * (u % 4 / 2);
    const int64_t n = 64 * (p / 1024) + 16 * (u / 8 % 4) + 8 * (u / 4 % 2) + u / 128;
    const bool sorted = marlin.input_order.has_value();
    const int64_t input = sorted ? word_at(*marlin.input_order, expert * columns + k) : k;
    const int64_t group =
        sorted ? word_at(*marlin.input_groups, expert * columns + k) : k / (columns / groups);
    const int64_t at = (expert * groups + group) * rows + n;
    dense[(expert * rows + n) * columns + input] =
        (core_test::value_of(code, field_at(marlin.codes, field, bits)) - zeros[at]) * scales[at];
  }
  return dense;
}

TEST(Marlin, HoldsTheSameWeights) {
  Dice dice(1);
  for (int trial = 0; trial < 30; ++trial) {
    SCOPED_TRACE(trial);
    Scheme scheme{.code = dice.pick({Code::Int4, Code::Int8, Code::E4M3}),
                  .group_size = dice.pick({0, 32, 64}),
                  .block_rows = dice.pick({0, 1, 48})};
    const Range rows{dice.roll(0, 1) * 64, 128};
    const Range columns{dice.roll(0, 1) * 64, 128};
    std::vector<Weight> experts;
    std::vector<float> expected;
    for (int64_t left = dice.roll(1, 3); left > 0; --left) {
      scheme.zero_points = is_integer(scheme.code) && dice.flip();
      scheme.act_order = columns.begin == 0 && dice.flip();
      StoredWeight stored = sample_weight(dice, 128, 128, scheme).stored;
      stored.row_scales = {dice.pick({0.5F, 4.0F})};  // Keeps the scales exact in fp16.
      experts.push_back(Weight(stored).slice(rows, columns));
      std::ranges::copy(experts.back().dequantize(), std::back_inserter(expected));
    }
    ASSERT_EQ(decoded(to_marlin(experts, DType::F16), scheme.code, rows.size(), columns.size()),
              expected);
  }
}

TEST(Marlin, GivesADenseWeightNoExpertAxis) {
  Dice dice(2);
  const Scheme scheme{.code = Code::Int4, .group_size = 16, .zero_points = true, .act_order = true};
  const MarlinWeight marlin =
      to_marlin(Weight(sample_weight(dice, 64, 48, scheme).stored), DType::BF16);
  EXPECT_THAT(marlin.codes.shape, ElementsAre(3, 128));
  EXPECT_THAT(marlin.scales.shape, ElementsAre(3, 64));
  EXPECT_THAT(marlin.zeros->shape, ElementsAre(3, 8));
  EXPECT_THAT(marlin.input_order->shape, ElementsAre(48));
  EXPECT_THAT(marlin.input_groups->shape, ElementsAre(48));
}

TEST(Marlin, RefusesWeightsThatItCannotHold) {
  Dice dice(3);
  StoredWeight stored = sample_weight(dice, 64, 96, {.code = Code::Int4, .group_size = 32}).stored;
  const Weight weight(stored);
  EXPECT_ERROR(to_marlin(weight, DType::F32), "not float32");
  EXPECT_ERROR(to_marlin(weight.slice({0, 48}, {0, 96}), DType::F16), "[48, 96]");
  EXPECT_ERROR(to_marlin(weight.slice({0, 64}, {16, 80}), DType::F16), "needs whole groups");
  EXPECT_ERROR(to_marlin(std::vector{weight, weight.slice({0, 64}, {0, 64})}, DType::F16),
               "cannot stack");
  EXPECT_ERROR(to_marlin(std::vector<Weight>{}, DType::F16), "at least one expert");
  stored.row_scales = {1e9};
  EXPECT_ERROR(to_marlin(Weight(stored), DType::F16), "does not fit float16");
  stored.input_scales.assign(96, 2);
  EXPECT_ERROR(to_marlin(Weight(stored), DType::F16), "scales its inputs");
  stored.scheme.code = Code::E2M1;
  EXPECT_ERROR(to_marlin(Weight(stored), DType::F16), "sample: found e2m1 codes");
}

TEST(Layouts, RefuseWrongTensors) {
  EXPECT_ERROR(marlin_repack(filled(DType::U8, {64, 24}), 4), "codes: found shape [64, 24]");
  EXPECT_ERROR(marlin_repack(filled(DType::U8, {64}), 4), "multiples of [64, 16]");
  EXPECT_ERROR(marlin_repack(filled(DType::U8, {0, 64, 16}), 4), "no elements");
  EXPECT_ERROR(marlin_repack(filled(DType::U8, {64, 16}), 3), "3 bits");
  EXPECT_ERROR(marlin_repack(filled(DType::I8, {64, 16}), 8), "found int8");
  EXPECT_ERROR(marlin_repack(filled(DType::U8, {64, 16}, 16), 4), "found 16, too large");
  EXPECT_ERROR(marlin_zero_points(filled(DType::U8, {2, 32}), 4), "zero points: found shape");
  EXPECT_ERROR(marlin_permute_scales(filled(DType::F16, {2, 96})), "[2, 96]");
  EXPECT_ERROR(marlin_permute_bias(filled(DType::F16, {48})), "[48]");
  EXPECT_ERROR(marlin_fold_exponent_bias(floats({1}, {256}), DType::BF16), "a scale of 256");
  EXPECT_ERROR(swizzle_block_scales(filled(DType::U8, {4})), "[4]");
  EXPECT_ERROR(reorder_gated_rows(filled(DType::U8, {3, 4})), "[3, 4]");
  EXPECT_ERROR(shuffle_rows(filled(DType::U8, {16, 4})), "multiples of [32, 1]");
  EXPECT_ERROR(shuffle_rows(filled(DType::U8, {32, 4}), 0), "epilogue tile of 0");
  EXPECT_ERROR(shuffle_block_scales(filled(DType::U8, {64, 4})), "multiples of [128, 1]");
  EXPECT_ERROR(nvfp4_factors(floats({1}, {1}), floats({2}, {1, 1})), "needed one shape");
  EXPECT_ERROR(nvfp4_factors(floats({2}, {1, 1}), floats({2}, {1, 0})),
               "input scales: value 1 is 0");
}

TEST(Nvfp4Factors, TakeTheLargestInputScaleOfThoseThatShareAnInput) {
  const Tensor weights = floats({2, 2}, {1, 3, 5, 7});
  const Tensor inputs = floats({2, 2}, {1, 2, 8, 4});
  const Nvfp4Factors apart = nvfp4_factors(weights, inputs);
  EXPECT_THAT(apart.alphas.to_floats(), ElementsAre(2, 6, 40, 56));
  EXPECT_THAT(apart.inverse_input_scales.to_floats(), ElementsAre(0.5, 0.125));
  const Nvfp4Factors shared = nvfp4_factors(weights, inputs, true);
  EXPECT_THAT(shared.alphas.to_floats(), ElementsAre(8, 24, 40, 56));
  EXPECT_THAT(shared.inverse_input_scales.to_floats(), ElementsAre(0.125));
  EXPECT_THAT(nvfp4_factors(floats({}, {3}), floats({}, {4})).alphas.to_floats(), ElementsAre(12));
}

}  // namespace
}  // namespace sprat::layouts
