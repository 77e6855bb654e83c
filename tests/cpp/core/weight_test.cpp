#include "sprat/weight.h"

#include <gmock/gmock.h>

#include <limits>

#include "core/expect_error.h"
#include "core/sample_weight.h"

namespace sprat::core_test {
namespace {

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

/// A [4, 32] int4 weight in two groups, after `change`.
template <class Change>
Weight changed(Change change) {
  Dice dice(8);
  StoredWeight stored = sample_weight(dice, 4, 32, {.code = Code::Int4, .group_size = 16}).stored;
  change(stored);
  return Weight(stored);
}

TEST(Weight, AnySliceOfASliceFollowsTheFormula) {
  Dice dice(9);
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    int64_t width = dice.roll(1, 300);
    auto [stored, dense] = sample_weight(dice, dice.roll(1, 70), width, sample_scheme(dice));
    Weight weight(stored);
    for (int depth = 0; depth < 3; ++depth) {
      ASSERT_EQ(weight.dequantize(), dense);
      ASSERT_EQ(weight.nbytes(), std::ssize(dense));
      const auto [first, last] = std::ranges::minmax(weight.column_groups());
      ASSERT_EQ(weight.groups(), (Range{first, last + 1}));
      const Range rows = dice.range(weight.rows());
      const Range columns = dice.range(weight.columns());
      weight = weight.slice(rows, columns);
      dense = cut(dense, width, rows, columns);
      width = columns.size();
    }
  }
}

TEST(Weight, PlainMatricesKeepTheirValues) {
  const std::vector<uint16_t> halves{0x3C00, 0xC000, 0x4200, 0x3800};
  const Weight weight = Weight::plain(Tensor::owning(DType::F16, {2, 2}, halves));
  EXPECT_EQ(weight.scheme().code, Code::F16);
  EXPECT_EQ(weight.nbytes(), 8);
  EXPECT_EQ(weight.slice({0, 2}, {1, 2}).dequantize(), (std::vector<float>{-2, 0.5}));
  EXPECT_ERROR(Weight::plain(Tensor::owning(DType::I16, {2, 2}, halves)), "found int16 [2, 2]");
  EXPECT_ERROR(Weight::plain(Tensor::owning(DType::F16, {4}, halves)), "needed a matrix");
  EXPECT_ERROR(Weight::plain(Tensor::owning(DType::F16, {kHuge, 2}, halves)), "needed 1 to");
  EXPECT_ERROR(Weight::plain({"w", DType::F16, {2, 2}, nullptr, {}}), "w: the matrix has no data");
}

TEST(Weight, DropsTablesThatSayNothing) {
  const Weight weight = changed([](StoredWeight& w) {
    w.zeros = byte_codes(std::vector<uint8_t>(8, 8), 2);
    w.column_groups.assign(16, 0);
    w.column_groups.resize(32, 1);
  });
  EXPECT_EQ(weight.scheme(), (Scheme{.code = Code::Int4, .group_size = 16}));
}

TEST(Weight, TakesBlocksLargerThanItself) {
  const auto values = [](int64_t size) {
    return changed([&](StoredWeight& w) { w.scheme.block_rows = w.scheme.group_size = size; })
        .dequantize();
  };
  EXPECT_EQ(values(kHuge), values(0));
}

TEST(Weight, RefusesABadSlice) {
  const Weight weight = changed([](StoredWeight& /*unchanged*/) {});
  for (const Range rows : {Range{-1, 2}, {2, 2}, {3, 1}, {0, 5}, {kHuge, -5}}) {
    EXPECT_ERROR(weight.slice(rows, {0, 32}), "sample: cannot take rows");
  }
  EXPECT_ERROR(weight.slice({0, 4}, {8, 16}).slice({0, 4}, {0, 9}), "columns 0 to 9 of 8");
  std::vector<float> too_few(127);
  EXPECT_ERROR(weight.dequantize(too_few), "needed 128");
}

TEST(Weight, RefusesABadOutline) {
  EXPECT_ERROR(changed([](auto& w) { w.rows = 0; }), "sample: found a [0, 32] weight");
  EXPECT_ERROR(changed([](auto& w) { w.columns = 1 << 25; }), "needed 1 to 16777216");
  EXPECT_ERROR(changed([](auto& w) { w.scheme.group_size = -1; }), "scale blocks of 1 by -1");
  EXPECT_ERROR(changed([](auto& w) { w.codes = nullptr; }), "no codes");
}

TEST(Weight, RefusesBadScales) {
  EXPECT_ERROR(changed([](auto& w) { w.scales.tensor.dtype = DType::I32; }), "int32 scales");
  EXPECT_ERROR(changed([](auto& w) { w.scheme.group_size = 8; }), "needed 4 by 4");
  EXPECT_ERROR(changed([](auto& w) { w.scales.offset = -1; }), "needed 4 by 2");
  EXPECT_ERROR(changed([](auto& w) { w.row_scales = {1, 2}; }), "2 global scales, needed 4");
  EXPECT_ERROR(changed([](auto& w) { w.row_scales = {INFINITY}; }), "global scale 0 is inf");
  EXPECT_ERROR(changed([](auto& w) { w.input_scales = {1}; }), "1 input factors, needed 32");

  std::vector<uint8_t> scales(8, 0x38);
  scales[5] = 0x7F;
  Tensor tensor = Tensor::owning(DType::E4M3, {8}, scales);
  tensor.name = "sample.scales";
  const auto with_strides = [&](int64_t block, int64_t group) {
    return changed([&](auto& w) { w.scales = {tensor, 0, block, group}; });
  };
  EXPECT_ERROR(with_strides(2, 1), "sample.scales: the scale of row 2, group 1 is nan");
  EXPECT_ERROR(with_strides(1, 4), "sample.scales: the scale of row 1, group 1 is nan");
}

TEST(Weight, RefusesBadGroupsAndZeroPoints) {
  EXPECT_ERROR(changed([](auto& w) { w.column_groups.assign(31, 0); }), "31 group indices");
  EXPECT_ERROR(changed([](auto& w) { w.column_groups.assign(32, 2); }), "index 2, needed 0 to 1");
  EXPECT_ERROR(changed([](auto& w) { w.column_groups.assign(32, -1); }), "index -1");
  const auto with_zeros = [](Code code, uint8_t zero) {
    return changed([&](auto& w) {
      w.scheme.code = code;
      w.zeros = byte_codes(std::vector(8, zero), 2);
    });
  };
  EXPECT_ERROR(with_zeros(Code::Int4, 16), "zero point of 16, too large for int4");
  EXPECT_ERROR(with_zeros(Code::E2M1, 0), "zero points on e2m1");
}

TEST(Weight, RefusesABadInputFormat) {
  using enum InputFormat::Type;
  const auto with = [](InputFormat input) {
    return changed([&](auto& w) { w.scheme.input = input; });
  };
  EXPECT_ERROR(with({.type = E4M3, .scale = 0}), "input scale is 0");
  EXPECT_ERROR(with({.type = E4M3, .scale = NAN}), "input scale is nan");
  EXPECT_ERROR(with({.type = E4M3, .max_magnitude = -1}), "input cap is -1");
  EXPECT_ERROR(with({.type = E4M3, .scaling = InputFormat::Scaling::PerGroup}), "groups of 0");
  EXPECT_ERROR(with({.type = E4M3, .asymmetric = true}), "only int8 has a zero point");
  EXPECT_ERROR(with({.type = Int8, .asymmetric = true, .zero_point = 128}), "zero point of 128");
  EXPECT_ERROR(with({.type = Int8, .zero_point = 1}), "zero point of 1");
}

}  // namespace
}  // namespace sprat::core_test
