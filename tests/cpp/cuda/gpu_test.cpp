// Asking for a GPU that cannot be used.

#include <gtest/gtest.h>

#include "core/expect_error.h"
#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

TEST(Gpu, OneThatIsNotThereIsAnErrorAndTheCpuStillWorks) {
  Dice dice(1);
  const Weight weight = random_weight(dice, schemes::kInt4, 16, 128);
  EXPECT_TRUE(built_with_cuda());
  EXPECT_ERROR(Linear(weight, {.device = Device::cuda(cuda_device_count())}), "GPU");
  const Matrix x = random_input(dice, DType::F32, 16, 128);
  EXPECT_LT(relative_error(run(Linear(weight), x).values(), reference::linear(weight, x.view())),
            kProductTolerance);
}

using GpuErrors = OnEachPath;
SPRAT_ON_PATHS(GpuErrors, gpu_paths());

TEST_P(GpuErrors, AnUnknownKernelChoiceIsNamed) {
  const ScopedVariable choice("SPRAT_CUDA_KERNELS", "fastest");
  EXPECT_ERROR(kernel_path(device()), "SPRAT_CUDA_KERNELS is 'fastest'");
}

TEST_P(GpuErrors, RunningOutOfMemoryLeavesTheGpuUsable) {
  EXPECT_ERROR(allocate(size_t{1} << 50, device()), "out of memory");
  Dice dice(2);
  const Weight weight = random_weight(dice, schemes::kInt4, 256, 128);
  const Allocator broken = [](size_t /*bytes*/, Device /*device*/) { return nullptr; };
  EXPECT_ERROR(Linear(weight, {.device = device()}, {.allocator = broken}),
               "the allocator returned");
  EXPECT_LT(error_of(weight, random_input(dice, DType::F16, 1, 128)), kProductTolerance);
}

}  // namespace
}  // namespace sprat::test
