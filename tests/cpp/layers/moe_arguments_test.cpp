#include <gtest/gtest.h>

#include "core/expect_error.h"
#include "support/experts.h"
#include "support/schemes.h"

namespace sprat::test {
namespace {

/// A call that is right until a test changes one thing.
struct MoeArguments : ::testing::Test {
  void call() const { layer.forward(x, routing, y, context); }

  Dice dice{1};
  std::vector<Expert> experts = random_experts(dice, schemes::kInt4, 4, 40, 24);
  Moe layer{experts};
  Matrix input = random_input(dice, DType::F16, 3, 40);
  Matrix output{DType::F16, 3, 40};
  Routes routes = random_routes(dice, 3, 2, 4);
  ConstMatrixView x = input.view();
  Routing routing = routes.view();
  MatrixView y = output.output();
  size_t bytes = layer.workspace_bytes(3, 2);
  std::shared_ptr<void> memory = allocate(bytes + 1, Device::cpu());
  RunContext context{{static_cast<std::byte*>(memory.get()), bytes}};
};

TEST_F(MoeArguments, TheRightOnesRun) {
  call();
  EXPECT_LT(relative_error(output.values(), reference::moe(experts, x, routing)),
            kWideMoeTolerance);
  EXPECT_EQ(layer.experts(), 4);
  EXPECT_EQ(layer.hidden_features(), 40);
  EXPECT_EQ(layer.intermediate_features(), 24);
}

TEST_F(MoeArguments, ExpertsMustFitEachOther) {
  EXPECT_ERROR(Moe(std::span<const Expert>{}), "found 0 experts in a layer, needed 1 to 4096");
  EXPECT_ERROR(Moe(std::vector(kMostExperts + 1, experts[0])), "found 4097 experts");
  experts[3].down_bias.resize(24);
  EXPECT_ERROR(Moe(experts), "the down bias has 24 values, needed 40");
  experts[2].gate = experts[2].down;
  EXPECT_ERROR(Moe(experts), "the gate projection is [40, 24], needed [24, 40]");
  experts[2].down = experts[2].up;
  EXPECT_ERROR(Moe(experts), "the down projection is [24, 40], needed [40, 24]");
  experts[1] = experts[1].slice({0, 23});
  EXPECT_ERROR(Moe(experts), "the up projection is [23, 40], needed [24, 40]");
}

TEST_F(MoeArguments, GatesMustFitTheActivation) {
  const MoeOptions ungated{.activation = parse_activation("relu2")};
  EXPECT_ERROR(Moe(experts, ungated), "expert 0 has a gate, but the relu2 activation takes none");
  experts[0].gate.reset();
  EXPECT_ERROR(Moe(experts), "expert 0 has no gate, but the silu activation takes one");
  experts[0].gate_bias.resize(24);
  EXPECT_ERROR(Moe(experts, ungated), "a gate bias in an expert with no gate");
}

TEST_F(MoeArguments, TheActivationMustMakeSense) {
  EXPECT_ERROR(Moe(experts, {.activation = {.limit = -1}}), "limit is -1");
  EXPECT_ERROR(Moe(experts, {.activation = {.alpha = NAN}}), "alpha is nan");
  EXPECT_ERROR(Moe(experts, {.activation = {.beta = 0}}), "beta is 0");
  EXPECT_ERROR(Moe(experts, {.activation = {.linear_beta = INFINITY}}), "linear_beta is inf");
}

TEST_F(MoeArguments, InputAndOutputMustFit) {
  y.rows = 2;
  EXPECT_ERROR(call(), "the output is 2 rows of float16, needed 3 rows");
  x.columns = 24;
  EXPECT_ERROR(call(), "the input has 24 features, needed 40");
}

TEST_F(MoeArguments, TheRoutingMustFit) {
  routing.weights.dtype = DType::F64;
  EXPECT_ERROR(call(), "routing weights is float64, needed float32, float16 or bfloat16");
  routing.weights.columns = 1;
  EXPECT_ERROR(call(), "routing weights is [3, 1], needed [3, 2]");
  routing.ids.data = nullptr;
  EXPECT_ERROR(call(), "expert ids is null");
  routing.ids.dtype = DType::I16;
  EXPECT_ERROR(call(), "expert ids is int16, needed int32 or int64");
  routing.ids.device = Device::cuda();
  EXPECT_ERROR(call(), "expert ids is on cuda:0, but the layer is on cpu");
  routing.ids.rows = 4;
  EXPECT_ERROR(call(), "expert ids is [4, 2], needed [3, 2]");
}

TEST_F(MoeArguments, ATokenHasOneToSixtyFourRoutes) {
  routing.ids.columns = routing.weights.columns = 0;
  EXPECT_ERROR(call(), "found a top_k of 0, needed 1 to 64");
  EXPECT_ERROR(layer.workspace_bytes(3, 65), "top_k of 65");
  EXPECT_ERROR(layer.launch(3, -1), "top_k of -1");
  EXPECT_ERROR(layer.launch(3, 2, DType::I32), "cannot run 3 rows of int32");
}

TEST_F(MoeArguments, TheWorkspaceMustBeLargeEnough) {
  context.workspace = context.workspace.first(bytes - 1);
  EXPECT_ERROR(call(), "the workspace has");
}

}  // namespace
}  // namespace sprat::test
