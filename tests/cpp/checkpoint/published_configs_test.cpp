// The config files of published models, over small tensors of the types that those models store.

#include <functional>

#include "checkpoint/folders.h"
#include "checkpoint/sketch.h"

namespace sprat {
namespace {

using Filler = std::function<void(Sketch&, const std::string& module)>;

constexpr int64_t kSide = 256;

Filler gptq_of(int bits, int64_t groups) {
  return [=](Sketch& sketch, const std::string& module) {
    sketch.set(module + ".qweight", I32, {kSide * bits / 32, kSide});
    sketch.set(module + ".qzeros", I32, {groups, kSide * bits / 32}, {0x77777777});
    sketch.set(module + ".scales", F16, {groups, kSide});
  };
}

Filler scaled_by(DType dtype, const std::string& suffix, const std::vector<int64_t>& shape) {
  return [=](Sketch& sketch, const std::string& module) {
    sketch.scaled(module, dtype, {kSide, kSide}, suffix, shape);
  };
}

void fill_awq(Sketch& sketch, const std::string& module) {
  sketch.gptq(module, kSide, kSide, 2).set(module + ".qweight", I32, {kSide, kSide / 8});
}
void fill_packed_g32(Sketch& sketch, const std::string& module) {
  sketch.packed(module, kSide, kSide, 8);
}
void fill_packed_asymmetric(Sketch& sketch, const std::string& module) {
  sketch.packed(module, kSide, kSide, 2).set(module + ".weight_zero_point", I32, {kSide / 8, 2});
}
void fill_packed_mxfp4(Sketch& sketch, const std::string& module) {
  sketch.set(module + ".weight_packed", U8, {kSide, kSide / 2})
      .set(module + ".weight_scale", U8, {kSide, 8});
}
void fill_static_fp8(Sketch& sketch, const std::string& module) {
  sketch.scaled(module, E4M3, {kSide, kSide}, "weight_scale", {})
      .set(module + ".input_scale", F32, {});
}
void fill_nvfp4(Sketch& sketch, const std::string& module) {
  sketch.nvfp4(module, kSide, kSide, 1);
}
void fill_fp4_expert(Sketch& sketch, const std::string& module) {
  sketch.set(module + ".weight", I8, {kSide, kSide / 2}).set(module + ".scale", E8M0, {kSide, 8});
}
void fill_gpt_oss(Sketch& sketch, const std::string& module) {
  const std::string stack = module.substr(0, module.rfind(".0."));
  sketch.set(stack + ".gate_up_proj_blocks", U8, {1, 64, 1, 16})
      .set(stack + ".gate_up_proj_scales", U8, {1, 64, 1});
  sketch.set(stack + ".down_proj_blocks", U8, {1, 32, 1, 16})
      .set(stack + ".down_proj_scales", U8, {1, 32, 1});
}

struct PublishedLayer {
  std::string model;
  std::string dialect;
  std::string module;
  Filler fill;
  std::string scheme;
};

std::vector<PublishedLayer> published_layers() {
  const std::string dense = "model.layers.3.mlp.up_proj";
  const std::string expert = "model.layers.3.mlp.experts.0.up_proj";
  const std::string tensors = "compressed-tensors";
  const std::string qwen = "model.language_model.layers.0.";
  const std::string nvfp4 = "nvfp4, e2m1 per group of 16, e4m3 scales";
  const std::string block_inputs = "e4m3 per group of 128";
  const std::string rounded_inputs = block_inputs + ", power-of-two scales";
  const Filler blocks = scaled_by(E4M3, "weight_scale_inv", {2, 2});
  const Filler rows = scaled_by(E4M3, "weight_scale", {kSide, 1});
  return {
      {"EXAONE-4-W8A8-community", tensors, dense, scaled_by(I8, "weight_scale", {kSide, 1}),
       "w8a8, int8 per token"},
      {"Genz-70b-GPTQ", "gptq", dense, gptq_of(3, 1), "int3-channel, none"},
      {"MiniMaxAI--MiniMax-M2.5", "fp8", "model.layers.3.mlp.gate_proj", blocks,
       "fp8-block, " + block_inputs},
      {"Qwen--Qwen2.5-7B-Instruct-GPTQ-Int4", "gptq", dense, gptq_of(4, 2), "int4-g128, none"},
      {"Qwen--Qwen3-30B-A3B-FP8", "fp8", expert, blocks, "fp8-block, " + block_inputs},
      {"Qwen--Qwen3-8B-AWQ", "awq", dense, fill_awq, "int4-g128-asym, none"},
      {"RedHatAI--Qwen3-8B-w4a16", tensors, dense, fill_packed_asymmetric, "int4-g128-asym, none"},
      {"Wizard-Vicuna-30B-Uncensored-GPTQ", "gptq", dense, gptq_of(4, 1), "int4-channel, none"},
      {"deepseek-ai--DeepSeek-V3.2", "fp8", expert, blocks, "fp8-block, " + rounded_inputs},
      {"meta-llama--Llama-3.1-405B-Instruct-FP8", "fp8", dense, rows, "fp8, e4m3 per token"},
      {"meta-llama--Llama-4-Maverick-FP8", tensors, expert, rows, "fp8, e4m3 per token"},
      {"moonshotai--Kimi-K2.5", tensors, "language_model." + expert, fill_packed_g32,
       "int4-g32, none"},
      {"moonshotai--Kimi-K3", tensors,
       "language_model.model.layers.3.block_sparse_moe.experts.0.w1", fill_packed_mxfp4,
       "mxfp4, none"},
      {"nvidia--DeepSeek-V3.1-NVFP4", "modelopt", expert, fill_nvfp4, nvfp4},
      {"nvidia--DeepSeek-V4-Flash-NVFP4", "modelopt", "layers.3.ffn.experts.0.w1", fill_nvfp4,
       nvfp4},
      {"nvidia--DeepSeek-V4-Flash-NVFP4", "modelopt", "layers.3.attn.wkv",
       scaled_by(E4M3, "scale", {2, 2}), "fp8-block, " + rounded_inputs},
      {"nvidia--DeepSeek-V4-Flash-NVFP4", "modelopt", "mtp.0.ffn.experts.0.w1", fill_fp4_expert,
       "mxfp4, " + rounded_inputs},
      {"nvidia--Kimi-K2.5-NVFP4", "modelopt", "language_model." + expert, fill_nvfp4, nvfp4},
      {"nvidia--Llama-3.1-70B-Instruct-FP8", "modelopt", dense, fill_static_fp8,
       "fp8, e4m3 static"},
      {"nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4", "modelopt",
       "backbone.layers.1.mixer.experts.0.up_proj", fill_nvfp4, nvfp4},
      {"nvidia--Qwen3.6-35B-A3B-NVFP4", "modelopt", qwen + "linear_attn.out_proj", fill_static_fp8,
       "fp8, e4m3 static"},
      {"nvidia--Qwen3.6-35B-A3B-NVFP4", "modelopt", qwen + "mlp.experts.0.up_proj", fill_nvfp4,
       "nvfp4, none"},
      {"nvidia--Qwen3.6-35B-A3B-NVFP4", "modelopt", "lm_head", fill_nvfp4, "nvfp4, none"},
      {"openai--gpt-oss-20b", "mxfp4", expert, fill_gpt_oss, "mxfp4, none"},
      {"wizard-mega-13B-GPTQ", "gptq", dense, gptq_of(4, 2), "int4-g128, none"},
  };
}

TEST(PublishedConfigs, GiveEachLayerItsScheme) {
  const fs::path parent = shared_folder() / "configs";
  if (!fs::exists(parent)) GTEST_SKIP() << parent << " is absent";
  const std::vector<PublishedLayer> layers = published_layers();
  for (const fs::path& folder : folders_in(parent)) {
    EXPECT_GT(std::ranges::count(layers, folder.filename().string(), &PublishedLayer::model), 0)
        << folder;
  }
  for (const PublishedLayer& layer : layers) {
    SCOPED_TRACE(layer.model);
    EXPECT_EQ(Checkpoint::dialect_of(parent / layer.model), layer.dialect);
    Sketch sketch("");
    for (const auto& file : fs::directory_iterator(parent / layer.model)) {
      sketch.side_files[file.path().filename()] = read_file(file);
    }
    sketch.config = sketch.side_files.at("config.json");
    layer.fill(sketch.set("unlisted.weight", BF16, {6, kSide}), layer.module);
    EXPECT_EQ(sketch.scheme(layer.module), layer.scheme);
    EXPECT_THAT(sketch.open().unquantized_tensors(), ElementsAre("unlisted.weight"));
  }
}

}  // namespace
}  // namespace sprat
