#include <gtest/gtest.h>

#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

using Fusion = OnEachPath;
SPRAT_ON_PATHS(Fusion, all_paths());

/// Checks each part on its own, since a large one would hide a small one's error.
void expect_parts_match(Dice& dice, std::span<const Weight> parts, Activations mode,
                        bool has_bias) {
  int64_t rows = 0;
  for (const Weight& part : parts) rows += part.rows();
  const std::vector<float> bias = random_floats(dice, has_bias ? rows : 0);
  const Linear layer = layer_of(parts, {.activations = mode, .bias = bias});
  const Matrix x = random_input(dice, DType::F32, 40, layer.in_features());
  const std::vector<float> y = run(layer, x).values();
  int64_t first = 0;
  for (const Weight& part : parts) {
    std::vector<float> outputs;
    for (int64_t token = 0; token < x.rows; ++token) {
      outputs.insert(outputs.end(), &y[token * rows + first],
                     &y[token * rows + first] + part.rows());
    }
    const auto own_bias = has_bias ? std::span(bias).subspan(first, part.rows()) : std::span(bias);
    EXPECT_LT(relative_error(outputs, reference::linear(part, x.view(), mode, own_bias)),
              kProductTolerance)
        << to_string(part.scheme()) << " from row " << first;
    first += part.rows();
  }
}

TEST_P(Fusion, AnyMixOfFormatsMatchesPartByPart) {
  Dice dice(1);
  for (int round = 0; round < 100; ++round) {
    const int64_t columns = dice.roll(16, 300);
    std::vector<Weight> parts;
    Scheme scheme = any_scheme(dice);
    for (int64_t count = dice.roll(2, 4); count > 0; --count) {
      if (dice.flip()) scheme = any_scheme(dice);
      scheme.zero_points = is_integer(scheme.code) && dice.flip();
      parts.push_back(random_weight(dice, scheme, dice.roll(6, 100), columns));
    }
    expect_parts_match(dice, parts, dice.pick({Activations::Wide, Activations::Declared}),
                       dice.flip());
  }
}

TEST_P(Fusion, PartsOfOneFormatShareALaunch) {
  Dice dice(2);
  const Weight parts[] = {random_weight(dice, schemes::kFp8Tensor, 384, 256),
                          random_weight(dice, schemes::kBf16, 48, 256),
                          random_weight(dice, schemes::kBf16, 48, 256)};
  const std::vector<Launch> launches = layer_of(parts).launches(1);
  ASSERT_EQ(launches.size(), 2);
  EXPECT_EQ(launches[0].outputs, (Range{0, 384}));
  EXPECT_EQ(launches[1].outputs, (Range{384, 480}));
  expect_parts_match(dice, parts, Activations::Wide, true);
}

TEST_P(Fusion, Nvfp4PartsKeepTheirOwnGlobalScales) {
  Dice dice(3);
  std::vector<Weight> parts;
  for (const float global_scale : {1e-4F, 1e-3F}) {
    StoredWeight stored = random_stored_weight(dice, schemes::kNvfp4, 128, 256);
    stored.row_scales = {global_scale};
    parts.emplace_back(stored);
  }
  EXPECT_EQ(layer_of(parts).launches(1).size(), 1);
  expect_parts_match(dice, parts, Activations::Wide, false);
}

TEST_P(Fusion, Fp8PartsKeepTheirOwnTensorScales) {
  Dice dice(4);
  std::vector<Weight> parts;
  for (const auto& [rows, scale] : {std::pair{256, 0.01F}, {64, 0.1F}, {64, 1.0F}}) {
    StoredWeight stored = random_stored_weight(dice, schemes::kFp8Tensor, rows, 256);
    stored.scales = {tensor_of(DType::F32, {1}, {&scale, 1})};
    parts.emplace_back(stored);
  }
  EXPECT_EQ(layer_of(parts).launches(1).size(), 1);
  expect_parts_match(dice, parts, Activations::Declared, false);
}

}  // namespace
}  // namespace sprat::test
