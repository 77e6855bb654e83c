// Routes a few tokens and runs them through a checkpoint's first layer of experts, on the CPU.
//
//     run_moe FOLDER

#include <sprat/sprat.h>

#include <cstdio>
#include <random>
#include <vector>

#include "relative_error.h"

namespace {

constexpr int64_t kTokens = 16;
constexpr int64_t kTopK = 2;
constexpr sprat::DType kType = sprat::DType::F32;

std::vector<float> random_values(int64_t count) {
  static std::mt19937 random(0);
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: run_moe FOLDER");
  const sprat::Checkpoint checkpoint(argv[1]);
  if (checkpoint.expert_layers().empty()) throw std::runtime_error("this model has no experts");
  const std::string& prefix = checkpoint.expert_layers().front();
  const auto [experts, activation, weight_on_input] = checkpoint.experts(prefix);
  const sprat::MoeOptions options{.activations = sprat::Activations::Wide,
                                  .activation = activation,
                                  .weight_on_input = weight_on_input};
  const sprat::Moe layer(experts, options);

  // A model gets the logits from its router, which is one more linear layer.
  const std::vector<float> logits = random_values(kTokens * layer.experts());
  std::vector<int32_t> ids(kTokens * kTopK);
  std::vector<float> weights(kTokens * kTopK);
  sprat::route({logits.data(), kType, kTokens, layer.experts()}, {.renormalize = true},
               {ids.data(), sprat::DType::I32, kTokens, kTopK},
               {weights.data(), kType, kTokens, kTopK}, {});
  const sprat::Routing routing{.ids = {ids.data(), sprat::DType::I32, kTokens, kTopK},
                               .weights = {weights.data(), kType, kTokens, kTopK}};

  const int64_t hidden = layer.hidden_features();
  const std::vector<float> x = random_values(kTokens * hidden);
  std::vector<float> y(x.size());
  const size_t bytes = layer.workspace_bytes(kTokens, kTopK);
  const auto workspace = sprat::allocate(bytes, options.device);
  layer.forward({x.data(), kType, kTokens, hidden}, routing, {y.data(), kType, kTokens, hidden},
                {.workspace = {static_cast<std::byte*>(workspace.get()), bytes}});

  const double error = relative_error(
      y, sprat::reference::moe(experts, {x.data(), kType, kTokens, hidden}, routing, options));
  std::printf("%s: %zu experts, %s, relative error %.1e\n", prefix.c_str(), experts.size(),
              layer.launch(kTokens, kTopK, kType).kernel.c_str(), error);
  return error <= 1e-2 ? 0 : 1;
} catch (const std::exception& error) {  // Every failure in sprat is a sprat::Error.
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
