// Shapes, scales and checkpoints that are known to trip mixture-of-experts layers.

#include <gtest/gtest.h>

#include "checkpoint/folders.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/sketch.h"
#include "support/experts.h"
#include "support/schemes.h"

namespace sprat::test {
namespace {

using MoeHardCases = OnEachPath;
SPRAT_ON_PATHS(MoeHardCases, all_paths());

std::vector<int64_t> equal_cuts(int64_t width, int64_t ranks) {
  std::vector<int64_t> cuts;
  for (int64_t rank = 0; rank <= ranks; ++rank) cuts.push_back(width * rank / ranks);
  return cuts;
}

/// Large experts that are quick to draw: each projection is another window on the rows of one
/// matrix, with a static input scale of its own.
std::vector<Expert> overlapping_experts(Dice& dice, const Scheme& scheme, int64_t count,
                                        int64_t hidden, int64_t intermediate) {
  const StoredWeight first = random_stored_weight(dice, scheme, intermediate + 2 * count, hidden);
  const StoredWeight second = random_stored_weight(dice, scheme, hidden + count, intermediate);
  const auto window = [&](StoredWeight whole, int64_t offset, int64_t rows, float input_size) {
    whole.scheme.input.scale *= input_size * dice.uniform(1, 2);
    const Range columns{0, whole.columns};
    return Weight(std::move(whole)).slice({offset, offset + rows}, columns);
  };
  std::vector<Expert> experts;
  experts.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    experts.push_back({window(first, 2 * i, intermediate, 1),
                       window(first, 2 * i + 1, intermediate, 1), window(second, i, hidden, 10)});
  }
  return experts;
}

TEST_P(MoeHardCases, KimiK3sExperts) {
  Dice dice(1);
  const int64_t count = device().is_cuda() ? 20 : 3;
  const auto experts = overlapping_experts(dice, schemes::kW4afp8, count, 3584, 3072);
  const Matrix x = random_input(dice, DType::BF16, device().is_cuda() ? 24 : 1, 3584);
  const Routes routes = random_routes(dice, x.rows, 16, count);
  for (const Activations mode : {Activations::Wide, Activations::Declared}) {
    EXPECT_LT(
        error_of(experts, x, routes, {.activations = mode, .activation = parse_activation("situ")}),
        moe_tolerance(schemes::kW4afp8, mode));
  }
}

TEST_P(MoeHardCases, GptOssExpertsAddTheirDownBiasOnceAcrossRanks) {
  constexpr int64_t kSide = 2880;
  Dice dice(2);
  auto experts = overlapping_experts(dice, schemes::kMxfp4, 4, kSide, kSide);
  for (Expert& expert : experts) {
    expert.gate_bias = random_floats(dice, kSide);
    expert.up_bias = random_floats(dice, kSide);
    expert.down_bias = random_floats(dice, kSide);
    for (float& bias : expert.down_bias) bias *= 100;  // As large as the products.
  }
  const Matrix x = random_input(dice, DType::BF16, 2, kSide);
  const Routes routes(2, std::vector<int64_t>{0, 3, 2, 1}, std::vector{0.7F, 0.3F, 0.4F, 0.6F});
  const Activation activation = parse_activation("gpt_oss");
  EXPECT_LT(tensor_parallel_error(experts, equal_cuts(kSide, 4), x, routes, activation),
            kWideMoeTolerance);
  EXPECT_LT(expert_parallel_error(experts, 2, x, routes, activation), kWideMoeTolerance);
}

TEST_P(MoeHardCases, RanksMayCutThroughGroupsAndBlocks) {
  struct Case {
    Scheme scheme;
    int64_t width;
    int64_t ranks;
  };
  Dice dice(3);
  for (const auto& [scheme, width, ranks] : {Case{schemes::kNvfp4, 1856, 8},
                                             {schemes::kNvfp4, 192, 1},
                                             {schemes::kActOrder, 512, 2},
                                             {schemes::kFp8Block, 1152, 2},
                                             {schemes::kFp8Block, 768, 4},
                                             {schemes::kFp8Block, 512, 8},
                                             {schemes::kAwq, 384, 2}}) {
    SCOPED_TRACE(text("{}, {} over {} ranks", to_string(scheme), width, ranks));
    const auto experts = random_experts(dice, scheme, 4, 256, width);
    const Matrix x = random_input(dice, DType::BF16, 16, 256);
    const Routes routes = random_routes(dice, x.rows, 2, 4);
    const std::vector<int64_t> cuts = equal_cuts(width, ranks);
    EXPECT_LT(tensor_parallel_error(experts, cuts, x, routes), kWideMoeTolerance);
    for (int64_t rank = 0; rank < ranks; ++rank) {
      EXPECT_LT(error_of(slices_of(experts, {cuts[rank], cuts[rank + 1]}), x, routes,
                         {.activations = Activations::Declared}),
                moe_tolerance(scheme, Activations::Declared))
          << "rank " << rank;
    }
  }
}

TEST_P(MoeHardCases, GateAndUpKeepTheirOwnGlobalScales) {
  Dice dice(4);
  const auto scaled = [&](float global_scale) {
    StoredWeight stored = random_stored_weight(dice, schemes::kNvfp4, 128, 256);
    stored.row_scales = {global_scale};
    return Weight(stored);
  };
  auto experts = random_experts(dice, schemes::kNvfp4, 4, 256, 128);
  for (Expert& expert : experts) {
    expert.gate = scaled(1e-4F);
    expert.up = scaled(1e-3F);
  }
  EXPECT_LT(error_of(experts, random_input(dice, DType::F16, 16, 256),
                     random_routes(dice, 16, 2, 4), {.activations = Activations::Wide}),
            kWideMoeTolerance);
}

TEST_P(MoeHardCases, OtherFunctionsThanSiluOnSymmetricCodes) {
  struct Case {
    Scheme scheme;
    int64_t hidden;
    int64_t width;
    std::string_view activation;
  };
  Dice dice(5);
  for (const auto& [scheme, hidden, width, name] :
       {Case{schemes::kInt4G32, 2816, 704, "gelu_pytorch_tanh"},
        {schemes::kNvfp4, 256, 128, "relu2"},
        {schemes::kAwq, 256, 256, "silu"}}) {
    const Activation activation = parse_activation(name);
    auto experts = overlapping_experts(dice, scheme, 4, hidden, width);
    for (Expert& expert : experts) {
      if (!activation.is_gated()) expert.gate.reset();
    }
    EXPECT_LT(
        error_of(experts, random_input(dice, DType::BF16, 8, hidden), random_routes(dice, 8, 2, 4),
                 {.activations = Activations::Wide, .activation = activation}),
        kWideMoeTolerance)
        << name;
  }
}

TEST_P(MoeHardCases, TheRoutedScalingCountsOnce) {
  Dice dice(6);
  const auto experts = random_experts(dice, schemes::kInt4, 4, 256, 128);
  const Matrix x = random_input(dice, DType::BF16, 16, 256);
  const Matrix logits = random_input(dice, DType::F32, 16, 4);
  std::vector<double> expected = reference::moe(experts, x.view(), routes_for(logits, 2).view());
  for (double& value : expected) value *= 2.5;
  const Matrix y = run(moe_of(experts), x, routes_for(logits, 2, {.scale = 2.5F}));
  EXPECT_LT(relative_error(y.values(), expected), kWideMoeTolerance);
}

TEST_P(MoeHardCases, W4afp8InputScalesMayGoByEitherName) {
  Dice dice(7);
  const Matrix x = random_input(dice, BF16, 9, 128);
  const Routes routes = random_routes(dice, 9, 1, 2);
  std::vector<Matrix> outputs;
  for (const bool numbered : {true, false}) {
    Sketch sketch(R"("quant_method": "w4afp8")", R"("hidden_act": "silu")");
    for (const auto& [name, alias] :
         {std::pair{"gate_proj", "w1"}, {"up_proj", "w3"}, {"down_proj", "w2"}}) {
      for (const int expert : {0, 1}) {
        const std::string module = text("experts.{}.{}", expert, name);
        sketch.set(module + ".weight", I8, {128, 64}, {0x1F, 0x92, 0x47, 0xE3, 0x6C})
            .set(module + ".weight_scale_inv", F32, {128, 1}, {0.01, 0.02, 0.03 + 0.01 * expert})
            .set(text("experts.{}.{}.input_scale", expert, numbered ? alias : name), F32, {1},
                 {0.25});
      }
    }
    const std::vector<Expert> experts = sketch.open().experts("experts").experts;
    EXPECT_EQ(experts[1].down.scheme().input.scale, 0.25F);
    const Moe layer = moe_of(experts, {.activations = Activations::Declared});
    EXPECT_LT(error_of(layer, experts, x, routes), kEightBitMoeTolerance);
    outputs.push_back(run(layer, x, routes));
  }
  EXPECT_EQ(outputs[0].bytes, outputs[1].bytes);
}

TEST_P(MoeHardCases, APlainSharedExpertMayJoinQuantizedOnes) {
  Dice dice(8);
  auto experts = random_experts(dice, schemes::kNvfp4, 4, 256, 128);
  experts.push_back(random_expert(dice, schemes::kBf16, 256, 128));
  const Moe layer = moe_of(experts, {.activations = Activations::Wide});
  for (const int64_t tokens : {1, 64}) {
    Routes routes = random_routes(dice, tokens, 3, 4);
    for (int64_t token = 0; token < tokens; ++token) routes.set_id(token, 2, 4);
    EXPECT_LT(error_of(layer, experts, random_input(dice, BF16, tokens, 256), routes),
              kWideMoeTolerance);
  }
}

TEST_P(MoeHardCases, ProducersExpertsGiveTheResultOfTheirExpectedWeights) {
  const fs::path parent = shared_folder() / "checkpoints";
  if (!fs::exists(parent)) GTEST_SKIP() << parent << " is absent";
  Dice dice(9);
  int layers = 0;
  for (const fs::path& folder : folders_in(parent)) {
    SCOPED_TRACE(folder);
    const Checkpoint stored(folder);
    for (const std::string& prefix : stored.expert_layers()) {
      const Checkpoint expected("{}", checkpoint::read_safetensors(
                                          checkpoint::Folder(folder).open("expected.safetensors")));
      const auto [experts, activation, on_input] = stored.experts(prefix);
      std::vector<Expert> plain = experts;
      for (size_t i = 0; i < plain.size(); ++i) {
        plain[i].gate = expected.weight(text("{}.{}.gate_proj", prefix, i));
        plain[i].up = expected.weight(text("{}.{}.up_proj", prefix, i));
        plain[i].down = expected.weight(text("{}.{}.down_proj", prefix, i));
      }
      const Moe layer =
          moe_of(experts, {.activations = Activations::Wide, .activation = activation});
      const Matrix x = random_input(dice, BF16, 64, layer.hidden_features());
      EXPECT_LT(error_of(layer, plain, x, random_routes(dice, 64, 2, layer.experts())),
                kWideMoeTolerance);
      ++layers;
    }
  }
  EXPECT_EQ(layers, 7);
}

}  // namespace
}  // namespace sprat::test
