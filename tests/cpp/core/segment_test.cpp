#include "core/segment.h"

#include <gtest/gtest.h>

#include "core/expect_error.h"
#include "core/sample_weight.h"

namespace sprat::core_test {
namespace {

/// Decodes a band as a kernel would and compares it with `dense`, which holds the whole segment.
void check_band(const Segment& segment, const ColumnPlan& plan, Range rows, const Band& band,
                const std::vector<float>& dense) {
  for (int64_t row = 0; row < rows.size(); ++row) {
    for (int64_t at = 0; at < plan.packed_columns; ++at) {
      const int64_t run = row * plan.runs() + at / plan.run_length;
      ASSERT_TRUE(segment.has_zeros() || band.zeros[run] == midpoint(segment.code()));
      ASSERT_TRUE(segment.has_run_scales() || band.scales[run] == 1);
      const uint8_t code = band.codes[row * plan.packed_columns + at];
      ASSERT_LT(code, 1 << bits_of(segment.code()));
      const float steps = value_of(segment.code(), code) - static_cast<float>(band.zeros[run]);
      const int64_t n = rows.begin + row;
      const int64_t k = plan.is_natural() ? at : plan.source_columns[at];
      if (n >= segment.rows() || k < 0 || k >= plan.columns) {
        ASSERT_EQ(steps, 0) << "padding at " << n << ", " << at;
      } else {
        ASSERT_EQ(steps * band.scales[run] * band.row_scales[row], dense[n * plan.columns + k]);
      }
    }
  }
}

TEST(Segment, BandsDecodeToTheWeights) {
  Dice dice(5);
  Band band;  // Reused, as packers do.
  for (int trial = 0; trial < 400; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t width = dice.roll(1, 300);
    const Range columns = dice.flip() ? dice.range(width) : Range{0, width};
    Scheme scheme = sample_scheme(dice);
    std::vector<Weight> parts;
    std::vector<float> dense;
    for (int64_t left = scheme.act_order ? 1 : dice.roll(1, 3); left > 0; --left) {
      scheme.zero_points = is_integer(scheme.code) && dice.flip();
      const int64_t height = dice.roll(1, 12);
      const Sample sample = sample_weight(dice, height, width, scheme);
      const Range rows = dice.range(height);
      parts.push_back(Weight(sample.stored).slice(rows, columns));
      std::ranges::copy(cut(sample.dense, width, rows, columns), std::back_inserter(dense));
    }
    const std::vector<Segment> segments = Segment::split(parts);
    ASSERT_EQ(segments.size(), 1);
    const Segment& segment = segments.front();
    ASSERT_EQ(segment.rows() * segment.columns(), std::ssize(dense));
    const ColumnPlan plan = segment.plan_columns({.alignment = dice.pick({16, 64})});
    const Range rows = dice.range(segment.rows() + 4);
    segment.read(rows, plan, band);
    ASSERT_NO_FATAL_FAILURE(check_band(segment, plan, rows, band, dense));
  }
}

TEST(Segment, PadsPlainWeightsWithZeros) {
  const Weight weight = Weight::plain(
      Tensor::owning(DType::BF16, {1, 3}, std::vector<uint16_t>{0x101, 0x202, 0x303}));
  const Segment segment = Segment::split({&weight, 1}).front();
  Band band{.codes = std::vector<uint8_t>(64, 0xFF), .scales{}, .zeros{}, .row_scales{}};
  segment.read({0, 2}, segment.plan_columns({}), band);
  std::vector<uint8_t> expected{1, 1, 2, 2, 3, 3};
  expected.resize(64);
  EXPECT_EQ(band.codes, expected);
  EXPECT_EQ(band.row_scales, (std::vector<float>{1, 0}));
}

TEST(Segment, MergesOnlyPartsThatOneLaunchCanMultiply) {
  Dice dice(6);
  const auto stored = [&](Scheme scheme) { return sample_weight(dice, 2, 64, scheme).stored; };
  const Weight first(stored({.code = Code::Int4, .group_size = 32}));
  const auto launches = [&](const StoredWeight& second) {
    return Segment::split(std::vector{first, Weight(second)}).size();
  };
  EXPECT_EQ(launches(stored({.code = Code::Int3, .group_size = 32, .zero_points = true})), 1);
  EXPECT_EQ(launches(stored({.code = Code::Int8, .group_size = 32})), 2);
  EXPECT_EQ(launches(stored({.code = Code::Int4, .group_size = 16})), 2);
  EXPECT_EQ(launches(stored({.code = Code::Int4, .group_size = 32, .act_order = true})), 2);
  EXPECT_EQ(
      launches(stored({.code = Code::Int4, .group_size = 32, .input{InputFormat::Type::E4M3}})), 2);
  StoredWeight smoothed = stored(first.scheme());
  smoothed.input_scales.assign(64, 2);
  EXPECT_EQ(launches(smoothed), 2);
}

TEST(Segment, RefusesANanCode) {
  Dice dice(7);
  StoredWeight stored = sample_weight(dice, 2, 3, {.code = Code::E4M3}).stored;
  stored.codes = byte_codes({0, 0x7E, 0xFE, 0, 0, 0xFF}, 3);
  const Weight weight(stored);
  const Segment segment = Segment::split({&weight, 1}).front();
  Band band;
  EXPECT_ERROR(segment.read({0, 2}, segment.plan_columns({}), band),
               "sample: the weight at row 1, column 2 is NaN");
}

}  // namespace
}  // namespace sprat::core_test
