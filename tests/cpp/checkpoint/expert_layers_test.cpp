// Whole layers of experts: two of them, each with a hidden size of 16 and a width of 32.

#include "checkpoint/folders.h"
#include "checkpoint/sketch.h"

namespace sprat {
namespace {

constexpr std::string_view kSilu = R"("hidden_act": "silu")";
constexpr std::string_view kRelu2 = R"("mlp_hidden_act": "relu2")";

using ProjectionNames = std::array<std::string_view, 3>;
constexpr ProjectionNames kWords = {"gate_proj", "up_proj", "down_proj"};

/// Calls `add(module, rows, columns, value)` for each named projection. Expert e's gate, up and
/// down have the values 10 e + 1, 2 and 3.
template <class Add>
void for_each_projection(std::string_view prefix, const ProjectionNames& names, const Add& add) {
  for (const int expert : {0, 1}) {
    for (int role = 0; role < 3; ++role) {
      if (names[role].empty()) continue;
      add(text("{}.{}.{}", prefix, expert, names[role]), role == 2 ? 16 : 32, role == 2 ? 32 : 16,
          10.0 * expert + role + 1);
    }
  }
}

Sketch& add_plain_experts(Sketch& sketch, std::string_view prefix,
                          const ProjectionNames& names = kWords) {
  for_each_projection(prefix, names,
                      [&](const auto& module, int64_t rows, int64_t columns, double value) {
                        sketch.set(module + ".weight", BF16, {rows, columns}, {value});
                      });
  return sketch;
}

Sketch plain_experts(std::string_view model = kSilu, const ProjectionNames& names = kWords) {
  Sketch sketch("", model);
  return add_plain_experts(sketch, "experts", names);
}

/// The first weight of gate, up and down of each expert.
std::vector<float> corners(const Sketch& sketch) {
  std::vector<float> values;
  for (const Expert& expert : sketch.open().experts("experts").experts) {
    if (expert.gate) values.push_back(expert.gate->dequantize().front());
    values.push_back(expert.up.dequantize().front());
    values.push_back(expert.down.dequantize().front());
    EXPECT_EQ(expert.up.rows(), 32);
  }
  return values;
}

TEST(ExpertLayers, EveryNamingGivesTheSameExperts) {
  EXPECT_THAT(corners(plain_experts()), ElementsAre(1, 2, 3, 11, 12, 13));
  EXPECT_THAT(corners(plain_experts(kSilu, {"w1", "w3", "w2"})), ElementsAre(1, 2, 3, 11, 12, 13));
  EXPECT_THAT(corners(plain_experts(kRelu2, {"", "up_proj", "down_proj"})),
              ElementsAre(2, 3, 12, 13));
}

TEST(ExpertLayers, EveryStackingGivesTheSameExperts) {
  // Each of `values` in turn, `run` times over.
  const auto runs = [](std::initializer_list<double> values, int run) {
    std::vector<double> all;
    for (const double value : values) all.insert(all.end(), run, value);
    return all;
  };
  Sketch sketch("", kSilu);
  sketch.set("experts.gate_up_proj", BF16, {2, 64, 16}, runs({1, 2, 11, 12}, 512))
      .set("experts.down_proj", BF16, {2, 16, 32}, runs({3, 13}, 512));
  EXPECT_THAT(corners(sketch), ElementsAre(1, 2, 3, 11, 12, 13));

  sketch.set("experts.gate_up_proj", BF16, {2, 16, 64}, runs({1, 2}, 32))
      .set("experts.down_proj", BF16, {2, 32, 16}, {3});
  EXPECT_THAT(corners(sketch), ElementsAre(1, 2, 3, 1, 2, 3));

  sketch.config = R"({"model_type": "gpt_oss", "hidden_act": "silu"})";
  sketch.set("experts.gate_up_proj", BF16, {2, 16, 64}, {1, 2})
      .set("experts.gate_up_proj_bias", BF16, {2, 64}, {4, 5})
      .set("experts.down_proj_bias", BF16, {2, 16}, {6});
  EXPECT_THAT(corners(sketch), ElementsAre(1, 2, 3, 1, 2, 3));
  const Expert biased = sketch.open().experts("experts").experts[1];
  EXPECT_EQ(biased.gate_bias, std::vector(32, 4.0F));
  EXPECT_EQ(biased.up_bias, std::vector(32, 5.0F));
  EXPECT_EQ(biased.down_bias, std::vector(16, 6.0F));
  EXPECT_EQ(sketch.open().expert_contents("experts").unquantized_tensors.size(), 4U);

  Sketch ungated(R"("quant_method": "fp8")", kRelu2);
  ungated.set("experts.up_proj", BF16, {2, 32, 16}, runs({2, 12}, 512))
      .set("experts.down_proj", BF16, {2, 16, 32}, runs({3, 13}, 512));
  EXPECT_THAT(corners(ungated), ElementsAre(2, 3, 12, 13));
  ungated.set("experts.up_proj", E4M3, {2, 32, 16}).set("experts.up_proj_scale", F32, {2}, {2, 12});
  ungated.set("experts.down_proj", E4M3, {2, 16, 32}).set("experts.down_proj_scale", F32, {}, {3});
  EXPECT_THAT(corners(ungated), ElementsAre(2, 3, 12, 3));
  EXPECT_EQ(ungated.open().expert_contents("experts").modules.size(), 4U);
}

TEST(ExpertLayers, AreListedWithWhatTheyHold) {
  Sketch sketch(kBlockFp8, kSilu);
  for (const char* prefix :
       {"10.mlp.experts", "2.mlp.experts", "2.mlp.shared_experts", "2.heads"}) {
    add_plain_experts(sketch, prefix, {"w1", "w3", "w2"});
  }
  sketch.scaled("2.mlp.experts.1.w2", E4M3, {16, 32}, "weight_scale_inv", {1, 1})
      .set("2.mlp.experts.e_score_correction_bias", F32, {2});
  const Checkpoint stored = sketch.open();
  EXPECT_THAT(stored.expert_layers(), ElementsAre("2.mlp.experts", "10.mlp.experts"));
  const ExpertContents contents = stored.expert_contents("2.mlp.experts");
  EXPECT_THAT(contents.modules, ElementsAre("2.mlp.experts.1.w2"));
  EXPECT_THAT(contents.unquantized_tensors,
              ElementsAre("2.mlp.experts.0.w1.weight", "2.mlp.experts.0.w2.weight",
                          "2.mlp.experts.0.w3.weight", "2.mlp.experts.1.w1.weight",
                          "2.mlp.experts.1.w3.weight"));
  EXPECT_EQ(stored.experts("2.mlp.experts").experts[1].down.scheme().code, Code::E4M3);
  EXPECT_ERROR(stored.experts("2.mlp"), "2.mlp: the checkpoint has no routed experts under this");
}

TEST(ExpertLayers, TakeTheirFunctionFromTheConfig) {
  using enum Activation::Kind;
  const auto read = [](std::string_view model) {
    return plain_experts(model).open().experts("experts");
  };
  const std::pair<std::string_view, Activation> cases[] = {
      {R"("hidden_act": "swish")", {Silu}},
      {R"("hidden_act": "gelu", "hidden_activation": "gelu_pytorch_tanh")", {GeluTanh}},
      {R"("hidden_act": "silu", "text_config": {"hidden_act": "gelu"})", {Gelu}},
      {R"("hidden_act": "silu", "swiglu_limit": 9.5)", {Silu, 9.5}},
      {R"("hidden_act": "silu", "swiglu_limits": [0, null])", {Silu}},
      {R"("hidden_act": "silu", "model_type": "deepseek_v4")", {Silu, 10}},
      {R"("hidden_act": "silu", "model_type": "gpt_oss")", {GptOss, 7}},
      {R"("swiglu_alpha": 1.5, "swiglu_limit": 6)", {GptOss, 6, 1.5}},
      {R"("hidden_act": "situ", "activation_situ_beta": 3, "activation_situ_linear_beta": null)",
       {.kind = Situ, .beta = 3, .linear_beta = 0}}};
  for (const auto& [model, activation] : cases) {
    EXPECT_EQ(read(model).activation, activation) << model;
    EXPECT_FALSE(read(model).weight_on_input);
  }
  EXPECT_TRUE(read(with(kSilu, R"("model_type": "llama4_text")")).weight_on_input);
  EXPECT_ERROR(read(R"("hidden_act": "mish")"), "hidden_act: unknown activation 'mish'");
  EXPECT_ERROR(read(""), "needed the name of the experts' activation");
  EXPECT_ERROR(read(R"("hidden_act": "situ")"), "activation_situ_beta");
  EXPECT_ERROR(read(with(kSilu, R"("swiglu_limit": -1)")), "swiglu_limit is -1");
  EXPECT_ERROR(read(with(kSilu, R"("swiglu_limits": [0, 7])")), "does not have this activation");
  EXPECT_ERROR(read(kRelu2), "experts.0.up_proj: expert 0 has a gate");
}

TEST(ExpertLayers, PublishedConfigsGiveTheirFunctions) {
  using enum Activation::Kind;
  const fs::path parent = shared_folder() / "configs";
  if (!fs::exists(parent)) GTEST_SKIP() << parent << " is absent";
  const std::tuple<std::string, Activation, int> models[] = {
      {"Qwen--Qwen3-30B-A3B-FP8", {Silu}, 128},
      {"meta-llama--Llama-4-Maverick-FP8", {Silu}, 128},
      {"moonshotai--Kimi-K3", {.kind = Situ, .beta = 4, .linear_beta = 25}, 896},
      {"nvidia--DeepSeek-V4-Flash-NVFP4", {Silu, 10}, 256},
      {"nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4", {Relu2}, 128},
      {"openai--gpt-oss-20b", {GptOss, 7}, 32}};
  for (const auto& [model, activation, count] : models) {
    SCOPED_TRACE(model);
    Sketch sketch("");
    sketch.config = read_file(parent / model / "config.json");
    const bool gated = activation.is_gated();
    const auto stack = [&](int experts) {
      sketch.set(gated ? "e.gate_up_proj" : "e.up_proj", BF16, {experts, gated ? 2 : 1, 1});
      return sketch.set("e.down_proj", BF16, {experts, 1, 1}).open().experts("e");
    };
    EXPECT_EQ(stack(count).activation, activation);
    EXPECT_EQ(stack(count).weight_on_input, model.starts_with("meta"));
    const int fewer = count - 1;
    EXPECT_ERROR(stack(fewer), text("e.{}: this expert is missing", fewer));
  }
}

TEST(ExpertLayers, WhatIsMissingOrUnknownIsNamed) {
  const auto read = [](const Sketch& sketch) { return sketch.open().experts("experts"); };
  EXPECT_ERROR(read(plain_experts(with(kSilu, R"("num_experts": 3)"))),
               "experts.2: this expert is missing");
  EXPECT_ERROR(read(plain_experts().set("experts.999999999999.w1.weight", BF16, {32, 16})),
               "experts.2: this expert is missing");
  EXPECT_ERROR(read(plain_experts().drop("experts.1.gate_proj.weight")),
               "experts.1: the gate projection is missing");
  EXPECT_ERROR(read(plain_experts().set("experts.1.w3.weight", BF16, {32, 16})),
               "also stored as experts.1.up_proj");
  EXPECT_ERROR(read(plain_experts().set("experts.0.norm.weight", BF16, {32})),
               "experts.0.norm.weight: unknown tensor");
  EXPECT_ERROR(read(plain_experts().set("experts.1.down_proj.weight", BF16, {16, 31})),
               "experts.1.down_proj: the down projection is [16, 31], needed [16, 32]");
  EXPECT_ERROR(read(plain_experts().set("experts.0.up_proj.bias", BF16, {32})),
               "experts.1.up_proj: the bias is missing");
}

TEST(ExpertLayers, ALostStaticInputScaleIsNamed) {
  Sketch nvfp4(kNvfp4, kSilu);
  Sketch w4afp8(R"("quant_method": "w4afp8")", kSilu);
  for_each_projection(
      "experts", kWords, [&](const auto& module, int64_t rows, int64_t columns, double) {
        nvfp4.nvfp4(module, rows, columns, 1);
        w4afp8.scaled(module, I8, {rows, columns / 2}, "weight_scale_inv", {rows, 1})
            .set(module + ".input_scale", F32, {1});
      });
  const std::string scale = "experts.1.up_proj.input_scale";
  for (Sketch& sketch : {std::ref(nvfp4), std::ref(w4afp8)}) {
    EXPECT_EQ(sketch.open().experts("experts").experts.size(), 2U);
    EXPECT_ERROR(sketch.set(scale, F32, {}, {0}).open().experts("experts"), scale + ": element 0");
  }
  EXPECT_ERROR(nvfp4.drop(scale).open(), scale + " is missing");
  EXPECT_ERROR(w4afp8.drop(scale).open().experts("experts"),
               "experts.1.up_proj: the static input scale is missing");
}

TEST(ExpertLayers, ProducersCheckpointsAreAccountedFor) {
  const fs::path parent = shared_folder() / "checkpoints";
  if (!fs::exists(parent)) GTEST_SKIP() << parent << " is absent";
  for (const fs::path& folder : folders_in(parent)) {
    SCOPED_TRACE(folder);
    const Checkpoint stored(folder);
    std::vector<std::string> modules = stored.modules();
    std::erase_if(modules, [](const auto& name) { return name.find("experts") == name.npos; });
    ASSERT_EQ(stored.expert_layers().size(), modules.empty() ? 0U : 1U);
    if (modules.empty()) continue;
    const std::string prefix = "model.layers.0.mlp.experts";
    const ExpertLayer layer = stored.experts(prefix);
    const bool gpt_oss = stored.dialect() == "mxfp4";
    EXPECT_EQ(layer.activation, parse_activation(gpt_oss ? "gpt_oss" : "silu"));
    EXPECT_EQ(3 * layer.experts.size(), modules.size());
    EXPECT_EQ(layer.experts[1].up_bias, stored.bias(prefix + ".1.up_proj"));
    EXPECT_EQ(stored.expert_contents(prefix).modules, modules);
    EXPECT_TRUE(stored.expert_contents(prefix).unquantized_tensors.empty());
  }
}

}  // namespace
}  // namespace sprat
