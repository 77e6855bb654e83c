// Shapes, scales and calls that are known to trip quantized layers.

#include <gtest/gtest.h>

#include <numeric>

#include "core/expect_error.h"
#include "core/text.h"
#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

using HardCases = OnEachPath;
SPRAT_ON_PATHS(HardCases, all_paths());

/// Every code and every scale is the same.
StoredWeight uniform_weight(const Scheme& scheme, int64_t rows, int64_t columns, uint8_t code,
                            float scale) {
  Dice dice(0);
  StoredWeight stored = random_stored_weight(dice, scheme, rows, columns);
  stored.codes = byte_codes(std::vector(rows * columns, code), columns);
  stored.scales = {tensor_of(scheme.scale_type, {1}, {&scale, 1})};
  return stored;
}

std::vector<float> times_ones(const StoredWeight& stored, DType dtype, int64_t tokens) {
  const Matrix ones(dtype, stored.columns, std::vector(tokens * stored.columns, 1.0F));
  return run(layer_of(Weight(stored)), ones).values();
}

TEST_P(HardCases, Fp32BlockScalesAreNotRounded) {
  const StoredWeight stored =
      uniform_weight(schemes::kFp8Block, 256, 256, float_to_e4m3(1), 0.003F);
  for (const int64_t tokens : {1, 64}) {
    // Tensor cores may be given the scale in fp16; the nearest power of two is 30% off.
    const float tolerance = device().is_cuda() ? 256 * 0.003F * 0x1p-11F : 0;
    EXPECT_THAT(times_ones(stored, DType::F32, tokens),
                ::testing::Each(::testing::FloatNear(256 * 0.003F, tolerance)));
  }
}

TEST_P(HardCases, ZeroPointsAreSubtractedAsStored) {
  StoredWeight stored = uniform_weight(schemes::kAwq, 64, 256, 9, 0.5F);
  for (const uint8_t zero : {8, 7}) {
    stored.zeros = byte_codes(std::vector(64 * 2, zero), 2);
    EXPECT_THAT(times_ones(stored, DType::F16, 1), ::testing::Each(128.0F * (9 - zero)));
  }
}

TEST_P(HardCases, Nvfp4BlockScalesDoNotOverflowFp16) {
  StoredWeight stored = uniform_weight(schemes::kNvfp4, 64, 4096, float_to_e2m1(6), 448);
  stored.row_scales = {1e-4F};
  for (const int64_t tokens : {1, 64}) {
    EXPECT_THAT(times_ones(stored, DType::F16, tokens), ::testing::Each(1101.0F));
  }
}

TEST_P(HardCases, TheSmallestScalesAreNotZero) {
  for (const auto& [scheme, smallest] :
       {std::pair{schemes::kNvfp4, 0x1p-9F}, {schemes::kInt4, 0x1p-24F}}) {
    StoredWeight stored =
        uniform_weight(scheme, 16, 256, scheme.code == Code::Int4 ? 9 : float_to_e2m1(1), smallest);
    stored.row_scales = {};
    for (const int64_t tokens : {1, 64}) {
      EXPECT_THAT(times_ones(stored, DType::F32, tokens), ::testing::Each(256 * smallest));
    }
  }
}

/// Some producers give a group of zeros a scale of 1, far above the rest of its row.
TEST_P(HardCases, ADeadGroupsScaleDoesNotCrowdOutTheOthers) {
  Dice dice(7);
  std::vector<int64_t> dead(128);
  std::iota(dead.begin(), dead.end(), 0);
  for (const Code code : {Code::Int4, Code::Int8, Code::E4M3}) {
    StoredWeight stored = random_stored_weight(dice, {.code = code, .group_size = 128}, 256, 512,
                                               {.zeroed_columns = dead});
    std::vector<float> scales(256 * 4, 1e-6F);
    for (size_t at = 0; at < scales.size(); at += 4) scales[at] = 1;
    stored.scales.tensor = tensor_of(DType::F32, {256, 4}, scales);
    for (const int64_t tokens : {1, 100}) {
      EXPECT_LT(error_of(Weight(stored), random_input(dice, DType::F32, tokens, 512)),
                kProductTolerance)
          << to_string(code) << ", " << tokens << " tokens";
    }
  }
}

TEST_P(HardCases, ANanScaleOrCodeStopsTheLoad) {
  EXPECT_ERROR(Weight(uniform_weight(schemes::kNvfp4, 64, 256, 1, NAN)),
               "the scale of row 0, group 0 is nan");
  EXPECT_ERROR(layer_of(Weight(uniform_weight(schemes::kFp8, 64, 256, 0x7F, 1))),
               "the weight at row 0, column 0 is NaN");
}

struct Split {
  Scheme scheme;
  int64_t rows;
  int64_t columns;
  int64_t ranks;
};

constexpr Split kSplits[] = {{schemes::kFp8Block, 256, 1152, 2}, {schemes::kFp8Block, 256, 768, 4},
                             {schemes::kFp8Block, 256, 512, 8},  {schemes::kFp8Block, 576, 256, 2},
                             {schemes::kAwq, 256, 384, 2},       {schemes::kAwq, 64, 29568, 8},
                             {schemes::kNvfp4, 256, 1856, 8},    {schemes::kNvfp4, 4304, 1152, 1},
                             {schemes::kInt4G32, 48, 256, 2},    {schemes::kActOrder, 256, 512, 2},
                             {schemes::kMxfp4, 128, 2880, 4}};

TEST_P(HardCases, RanksAddUpToTheWholeLayerWhereverTheyAreCut) {
  const LinearOptions wide{.activations = Activations::Wide};
  Dice dice(1);
  for (const auto& [scheme, rows, columns, ranks] : kSplits) {
    SCOPED_TRACE(text("{} [{}, {}] on {} ranks", to_string(scheme), rows, columns, ranks));
    const Weight weight = random_weight(dice, scheme, rows, columns);
    const Matrix x = random_input(dice, DType::BF16, 6, columns);
    const std::vector<float> inputs = x.values();
    const std::vector<double> whole = reference::linear(weight, x.view());
    std::vector<double> summed(whole.size());
    std::vector<double> joined(whole.size());
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const int64_t width = columns / ranks;
      Matrix own(x.dtype, x.rows, width);
      for (int64_t at = 0; at < x.rows * width; ++at) {
        own.set(at / width, at % width, inputs[at / width * columns + rank * width + at % width]);
      }
      const Weight by_columns = weight.slice({0, rows}, {rank * width, (rank + 1) * width});
      const std::vector<float> partial = run(layer_of(by_columns, wide), own).values();
      for (size_t at = 0; at < partial.size(); ++at) summed[at] += partial[at];
      EXPECT_LT(error_of(by_columns, own, {.activations = Activations::Declared}),
                kProductTolerance);

      const int64_t height = rows / ranks;
      const Weight by_rows = weight.slice({rank * height, (rank + 1) * height}, {0, columns});
      const std::vector<float> share = run(layer_of(by_rows, wide), x).values();
      for (int64_t at = 0; at < std::ssize(share); ++at) {
        joined[at / height * rows + rank * height + at % height] = share[at];
      }
    }
    EXPECT_LT(relative_error(summed, whole), kProductTolerance);
    EXPECT_LT(relative_error(joined, whole), kProductTolerance);
  }
}

TEST_P(HardCases, W8a8MatchesAtFewAndManyTokens) {
  Dice dice(3);
  const Weight weight = random_weight(dice, schemes::kW8a8, 1024, 1024);
  for (const int64_t tokens : {1, 16, 512}) {
    EXPECT_LT(error_of(weight, random_input(dice, DType::BF16, tokens, 1024)), kProductTolerance);
  }
}

TEST_P(HardCases, RealRowsIgnoreWhatPadsTheBatch) {
  constexpr int64_t kReal = 8;
  Dice dice(4);
  for (const Scheme& scheme : schemes::kAll) {
    const Weight weight = random_weight(dice, scheme, 64, 256);
    for (const Activations mode : {Activations::Wide, Activations::Declared, Activations::Int8}) {
      const Linear layer = layer_of(weight, {.activations = mode});
      std::vector<float> inputs = random_floats(dice, kReal * 256);
      const auto padded_with = [&](float filler) {
        inputs.resize(kReal * 256);
        inputs.resize(64 * 256, filler);
        std::vector<float> y = run(layer, Matrix(DType::BF16, 256, inputs)).values();
        y.resize(kReal * 64);
        return y;
      };
      EXPECT_EQ(padded_with(NAN), padded_with(0)) << to_string(scheme) << ", " << to_string(mode);
    }
  }
}

TEST_P(HardCases, RepeatedCallsGiveTheSameBits) {
  Dice dice(5);
  const Linear layer = layer_of(random_weight(dice, schemes::kInt4, 256, 8960));
  const Matrix x = random_input(dice, DType::F16, 1, 8960);
  const Matrix first = run(layer, x);
  for (int call = 0; call < 100; ++call) ASSERT_EQ(run(layer, x).bytes, first.bytes);
}

TEST_P(HardCases, AStridedInputEqualsItsContiguousCopy) {
  Dice dice(6);
  for (const Scheme& scheme : schemes::kAll) {
    const Linear layer = layer_of(random_weight(dice, scheme, 256, 512));
    const Matrix strided = random_input(dice, DType::BF16, 9, 512, {.gap = 64});
    EXPECT_EQ(run(layer, strided).bytes,
              run(layer, Matrix(DType::BF16, 512, strided.values())).bytes)
        << to_string(scheme);
  }
}

}  // namespace
}  // namespace sprat::test
