#include <gtest/gtest.h>

#include "core/text.h"
#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

using Rounding = OnEachPath;
SPRAT_ON_PATHS(Rounding, all_paths());

void expect_declared_bits(Dice& dice, const Scheme& scheme) {
  const int64_t size = dice.roll(1, 300);
  const Range cut = dice.flip() ? dice.range(size) : Range{0, size};
  const Weight weight = identity_weight(dice, scheme, size, dice.flip()).slice(cut, cut);
  const Matrix x = random_input(dice, DType::F32, dice.roll(1, 9), cut.size());
  const std::vector<double> expected = reference::linear(weight, x.view(), Activations::Declared);
  const std::vector<float> found =
      run(layer_of(weight, {.activations = Activations::Declared}), x).values();
  // A GPU multiplies a group's codes by their scale in fp16. A wrong code is 8 times further off.
  const bool is_exact =
      !OnEachPath::device().is_cuda() || scheme.input.scaling != InputFormat::Scaling::PerGroup;
  for (size_t at = 0; at < found.size(); ++at) {
    const auto wanted = static_cast<float>(expected[at]);
    ASSERT_NEAR(found[at], wanted, is_exact ? 0 : std::abs(wanted) * 0x1.01p-11)
        << text("{} with inputs {}", to_string(scheme), to_string(scheme.input));
  }
}

TEST_P(Rounding, RoundsAsDeclaredBitForBit) {
  Dice dice(1);
  for (int round = 0; round < 300; ++round) {
    expect_declared_bits(dice, {.code = Code::F32, .input = any_input_format(dice)});
  }
}

TEST_P(Rounding, KeepsDeclaredCodesExactInNarrowOperands) {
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

}  // namespace
}  // namespace sprat::test
