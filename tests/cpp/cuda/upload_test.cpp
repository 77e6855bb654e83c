// Weights reach the GPU a batch of panels at a time.

#include <gtest/gtest.h>

#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

using Upload = OnEachPath;
SPRAT_ON_PATHS(Upload, gpu_paths());

TEST_P(Upload, AWeightLargerThanThePinnedBufferArrivesWhole) {
  Dice dice(1);
  const Weight weight = random_weight(dice, schemes::kFp8Block, 16400, 4352);
  EXPECT_LT(error_of(weight, random_input(dice, DType::BF16, 1, 4352)), kProductTolerance);
}

/// The first panel suggests one-byte scales, which have no sign.
TEST_P(Upload, AScaleInTheLastPanelCanStillWidenThemAll) {
  Dice dice(2);
  StoredWeight stored = random_stored_weight(dice, schemes::kNvfp4, 130, 256);
  Tensor& tensor = stored.scales.tensor;
  std::vector<float> scales = tensor.to_floats();
  scales.back() = -std::ranges::max(scales);
  tensor = tensor_of(tensor.dtype, tensor.shape, scales);
  EXPECT_LT(error_of(Weight(stored), random_input(dice, DType::BF16, 8, 256)), kProductTolerance);
}

}  // namespace
}  // namespace sprat::test
