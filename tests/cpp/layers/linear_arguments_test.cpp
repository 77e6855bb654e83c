#include <gtest/gtest.h>

#include "core/expect_error.h"
#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

/// A call that is right until a test changes one thing.
struct LinearArguments : ::testing::Test {
  void call() const { layer.forward(x, y, context); }

  Dice dice{1};
  Weight weight = random_weight(dice, schemes::kInt4, 24, 40);
  Linear layer{weight};
  Matrix input = random_input(dice, DType::F16, 3, 40);
  Matrix output{DType::F16, 3, 24};
  ConstMatrixView x = input.view();
  MatrixView y = output.output();
  size_t bytes = layer.workspace_bytes(3);
  std::shared_ptr<void> memory = allocate(bytes + 1, Device::cpu());
  RunContext context{{static_cast<std::byte*>(memory.get()), bytes}};
};

TEST_F(LinearArguments, TheRightOnesRun) {
  call();
  EXPECT_LT(relative_error(output.values(), reference::linear(weight, x)), kProductTolerance);
  EXPECT_EQ(layer.in_features(), 40);
  EXPECT_EQ(layer.out_features(), 24);
  EXPECT_EQ(layer.device(), Device::cpu());
  EXPECT_EQ(layer.activations(), Activations::Auto);
}

TEST_F(LinearArguments, NoTokensNeedNoMemory) {
  EXPECT_EQ(layer.workspace_bytes(0), 0);
  EXPECT_TRUE(layer.launches(0).empty());
  EXPECT_NO_THROW(layer.forward({nullptr, DType::F16, 0, 40}, {nullptr, DType::F16, 0, 24}, {}));
}

TEST_F(LinearArguments, PartsAndBiasMustFit) {
  EXPECT_ERROR(Linear(std::span<const Weight>{}), "at least one weight");
  const Weight parts[] = {weight, random_weight(dice, schemes::kInt4, 24, 41)};
  EXPECT_ERROR(Linear(parts), "which has 40 inputs, with random, which has 41");
  const std::vector<float> bias(23);
  EXPECT_ERROR(Linear(weight, {.bias = bias}), "random: the bias has 23 values, needed 24");
}

TEST_F(LinearArguments, WidthsMustMatch) {
  y.columns = 23;
  EXPECT_ERROR(call(), "random: the output has 23 features, needed 24");
  x.columns = 39;
  EXPECT_ERROR(call(), "random: the input has 39 features, needed 40");
}

TEST_F(LinearArguments, RowsMustMatch) {
  y.rows = 2;
  EXPECT_ERROR(call(), "the output is 2 rows of float16, needed 3 rows");
  x.rows = -1;
  EXPECT_ERROR(call(), "the input has -1 rows");
  EXPECT_ERROR(layer.launches(-1), "cannot run -1 rows");
}

TEST_F(LinearArguments, TypesMustMatchAndBeFloatingPoint) {
  y.dtype = DType::BF16;
  EXPECT_ERROR(call(), "the output is 3 rows of bfloat16, needed 3 rows of float16");
  x.dtype = DType::I16;
  EXPECT_ERROR(call(), "the input is int16, needed float32, float16 or bfloat16");
  EXPECT_ERROR(layer.launches(1, DType::F64), "cannot run 1 rows of float64");
}

TEST_F(LinearArguments, DevicesMustMatch) {
  x.device = Device::cuda(1);
  EXPECT_ERROR(call(), "the input is on cuda:1, but the layer is on cpu");
}

TEST_F(LinearArguments, RowsMustNotOverlap) {
  y.row_stride = 23;
  EXPECT_ERROR(call(), "the output has a row stride of 23, needed 24 or more");
}

TEST_F(LinearArguments, PointersMustBeAligned) {
  y.data = nullptr;
  EXPECT_ERROR(call(), "the output is null");
  x.data = input.bytes.data() + 1;
  EXPECT_ERROR(call(), "the input is null, or not aligned");
}

TEST_F(LinearArguments, TheWorkspaceMustBeLargeEnoughAndAligned) {
  std::byte* start = context.workspace.data();
  context.workspace = {start, layer.workspace_bytes(x) - 1};
  EXPECT_ERROR(call(), "the workspace has");
  context.workspace = {start + 1, bytes};
  EXPECT_ERROR(call(), "aligned to 64");
}

}  // namespace
}  // namespace sprat::test
