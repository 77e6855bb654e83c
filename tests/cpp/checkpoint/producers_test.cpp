// Checkpoints that the producers packed, against the weights that the producers decode from them.

#include <gmock/gmock.h>

#include <cmath>

#include "checkpoint/folders.h"
#include "checkpoint/safetensors.h"
#include "sprat/checkpoint.h"
#include "support/dice.h"

namespace sprat {
namespace {

void expect_values(const Weight& weight, const Tensor& expected, Range rows, Range columns) {
  const std::vector<float> wanted = expected.to_floats();
  const std::vector<float> found = weight.slice(rows, columns).dequantize();
  for (int64_t i = 0; i < std::ssize(found); ++i) {
    const int64_t row = rows.begin + i / columns.size();
    const int64_t column = columns.begin + i % columns.size();
    const float value = wanted[row * weight.columns() + column];
    ASSERT_NEAR(found[i], value, 1e-6 * std::abs(value))
        << expected.name << " at " << row << ", " << column;
  }
}

void expect_producers_weights(const fs::path& parent) {
  test::Dice dice(1);
  const std::vector<fs::path> folders = folders_in(parent);
  EXPECT_GE(folders.size(), 29U);
  for (const fs::path& folder : folders) {
    SCOPED_TRACE(folder);
    const Checkpoint stored(folder);
    EXPECT_EQ(Checkpoint::dialect_of(folder), stored.dialect());
    std::vector<std::string> modules;
    for (const Tensor& expected :
         checkpoint::read_safetensors(checkpoint::Folder(folder).open("expected.safetensors"))) {
      modules.push_back(expected.name.substr(0, expected.name.rfind('.')));
      const Weight weight = stored.weight(modules.back());
      ASSERT_THAT(expected.shape, testing::ElementsAre(weight.rows(), weight.columns()));
      expect_values(weight, expected, {0, weight.rows()}, {0, weight.columns()});
      expect_values(weight, expected, dice.range(weight.rows()), dice.range(weight.columns()));
    }
    EXPECT_FALSE(modules.empty());
    EXPECT_THAT(stored.modules(), testing::UnorderedElementsAreArray(modules));
  }
}

TEST(Producers, TrimmedCheckpointsDecodeToTheirWeights) { expect_producers_weights(kSamples); }

TEST(Producers, FullCheckpointsDecodeToTheirWeights) {
  const fs::path parent = shared_folder() / "checkpoints";
  if (!fs::exists(parent)) GTEST_SKIP() << parent << " is absent";
  expect_producers_weights(parent);
}

}  // namespace
}  // namespace sprat
