// How tensors are shared out between quantized modules, the KV cache and the host.

#include <cmath>

#include "checkpoint/folders.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/sketch.h"

namespace sprat {
namespace {

TEST(Catalog, ListsModulesInNaturalOrderAndLeavesTheRestToTheHost) {
  Sketch sketch(kGptq);
  for (const char* name : {"h.10.up", "h.2.up", "h.2.down"}) sketch.gptq(name, 8, 128, 1);
  sketch.set("h.2.up.bias", F16, {8}, {3}).set("h.2.norm.weight", F16, {8});
  sketch.set("h.2.act.scales", F16, {8}).set("h.2.up_too.weight", F16, {8, 8});
  const Checkpoint stored = sketch.open();
  EXPECT_THAT(stored.modules(), ElementsAre("h.2.down", "h.2.up", "h.10.up"));
  EXPECT_THAT(stored.unquantized_tensors(),
              ElementsAre("h.2.act.scales", "h.2.norm.weight", "h.2.up_too.weight"));
  EXPECT_EQ(stored.bias("h.2.up"), std::vector<float>(8, 3));
  EXPECT_TRUE(stored.bias("h.10.up").empty());
  EXPECT_EQ(stored.weight("h.2.up").nbytes(), 8 * 128 / 2 + 4 + 16);
  EXPECT_ERROR(stored.weight("h.3.up"), "h.3.up: the checkpoint has no module");
  EXPECT_ERROR(stored.bias("h.3.up"), "h.3.up: the checkpoint has no module");
  EXPECT_ERROR(stored.tensor("h.2.up"), "h.2.up: the checkpoint has no tensor");
  EXPECT_ERROR(stored.weight("h.2.norm"), "h.2.norm.weight: found float16 [8]");
}

TEST(Catalog, ServesThePlainMatricesOfGpt2) {
  Sketch sketch("");
  sketch.set("wte.weight", F32, {2, 2}, {1, 2, 3, 4}).set("h.0.attn.c_attn.weight", F32, {2, 6});
  sketch.set("h.0.attn.c_attn.bias", F32, {6}).set("h.0.attn.masked_bias", F32, {});
  for (const DType mask : {F32, U8, Bool}) {
    const Checkpoint stored = sketch.set("h.0.attn.bias", mask, {1, 1, 4, 4}).open();
    EXPECT_EQ(stored.dialect(), "none");
    EXPECT_TRUE(stored.modules().empty());
    EXPECT_EQ(stored.unquantized_tensors().size(), 5U);
    EXPECT_THAT(stored.weight("wte").dequantize(), ElementsAre(1, 2, 3, 4));
    EXPECT_EQ(stored.weight("h.0.attn.c_attn").columns(), 6);
    EXPECT_EQ(stored.bias("h.0.attn.c_attn").size(), 6U);
  }
}

TEST(Catalog, EveryTensorOfAQuantizedModuleIsNeeded) {
  int checked = 0;
  for (const fs::path& folder : folders_in(kSamples)) {
    const Checkpoint whole(folder);
    Sketch sketch("");
    sketch.config = whole.config();
    for (const auto& file : fs::directory_iterator(folder)) {
      sketch.side_files[file.path().filename()] = read_file(file);
    }
    for (const Tensor& tensor : checkpoint::read_model_tensors(checkpoint::Folder(folder))) {
      sketch.tensors[tensor.name] = tensor;
    }
    const std::string module = whole.modules().front();
    for (const auto& [name, tensor] : sketch.tensors) {
      if (!name.starts_with(module + ".")) continue;
      SCOPED_TRACE(text("{} without {}", folder.string(), name));
      const bool optional =
          name.ends_with(".bias") || name.ends_with(".pre_quant_scale") ||
          (name.ends_with(".g_idx") && !whole.weight(module).scheme().act_order) ||
          (name.ends_with("_scale_2") && folder.filename() == "modelopt-w4a8-awq");
      if (optional) continue;
      Sketch damaged = sketch;
      damaged.drop(name);
      // With nothing left that marks it as quantized, the rest is the host's to reject.
      if (name.ends_with(".B")) {
        EXPECT_THAT(damaged.open().unquantized_tensors(), ElementsAre(module + ".s"));
      } else {
        EXPECT_THROW(damaged.open(), Error);
      }
      ++checked;
    }
  }
  EXPECT_GT(checked, 70);
}

TEST(Catalog, RefusesWhatNoOneWouldApply) {
  const auto gptq = [] { return Sketch(kGptq).gptq("m", 8, 128, 1); };
  EXPECT_ERROR(gptq().set("m.smooth", F16, {128}).open(), "m.smooth: unknown tensor in a gptq");
  EXPECT_ERROR(gptq().set("m.lora_A.weight", F16, {2, 128}).open(), "m.lora_A.weight: unknown");
  EXPECT_ERROR(gptq().set("m.weight", F16, {8, 128}).open(), "m.weight: unknown");
  EXPECT_ERROR(gptq().set("m.bias", F16, {9}).open(),
               "m.bias: found float16 [9], needed the shape [8]");
  EXPECT_ERROR(gptq().drop("m.scales").open(), "m.scales is missing");
  EXPECT_ERROR(gptq().drop("m.qweight").open(), "m.qzeros: found no quantized weight");
  EXPECT_ERROR(gptq().set("n.weight", I8, {8, 8}).open(), "n.qweight is missing");
  EXPECT_ERROR(gptq().set("n.in_proj_weight", E4M3, {8, 8}).open(),
               "n.in_proj_weight: found float8");
  EXPECT_ERROR(gptq().set("m.bias", F16, {8}, {NAN}).open().bias("m"), "m.bias: element 0 is nan");
  EXPECT_ERROR(Sketch("").gptq("m", 8, 128, 1).open(), "has no quantization_config");
  EXPECT_ERROR(Sketch(kBlockFp8).set("m.weight", E4M3, {8, 8}).open(),
               "m.weight_scale_inv is missing");
  EXPECT_ERROR(Sketch(kBlockFp8).scaled("m", BF16, {8, 8}, "weight_scale_inv", {1, 1}).open(),
               "m.weight: found bfloat16");
}

TEST(Catalog, ChecksTensorsFromAHost) {
  EXPECT_ERROR(Checkpoint("{}", {{"a", F32, {2}, nullptr, nullptr}}), "a: the tensor has no data");
  EXPECT_ERROR(Checkpoint("{}", {{"a", F32, {-2}, nullptr, nullptr}}), "not a possible shape");
}

TEST(Catalog, SkipListsDoNotOverruleTensors) {
  for (const char* list :
       {"ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "unrelated"}) {
    Sketch sketch(text(R"("quant_method": "w4afp8", "{}": ["b_proj", "experts.0.gate"])", list));
    sketch.scaled("experts.0.gate_proj", I8, {8, 128}, "weight_scale_inv", {8, 2});
    sketch.set("experts.0.w1.input_scale", BF16, {1}).set("b_proj.weight", BF16, {6, 256});
    sketch.scaled("o_proj", E4M3, {256, 256}, "weight_scale", {});
    EXPECT_EQ(sketch.scheme("experts.0.gate_proj"), "w4afp8, e4m3 static");
    EXPECT_EQ(sketch.scheme("o_proj"), "fp8, e4m3 per token");
    EXPECT_EQ(sketch.scheme("b_proj"), "bf16, none");
  }
  Sketch prefix(with(kBlockFp8, R"("modules_to_not_convert": ["mlp.gate"])"));
  prefix.scaled("mlp.gate_proj", E4M3, {256, 256}, "weight_scale_inv", {2, 2});
  EXPECT_THAT(prefix.values("mlp.gate_proj"), Each(0.5F));

  Sketch renamed(with(kNvfp4, R"("ignore": ["language_model.layers.0.self_attn*"])"));
  renamed.set("model.layers.0.self_attn.q_proj.weight", BF16, {8, 16});
  renamed.set("mlp.shared_expert.up_proj.weight", BF16, {8, 16})
      .nvfp4("mlp.experts.0.up_proj", 8, 16, 1);
  EXPECT_THAT(renamed.open().modules(), ElementsAre("mlp.experts.0.up_proj"));
  EXPECT_EQ(renamed.scheme("model.layers.0.self_attn.q_proj"), "bf16, none");
}

TEST(Catalog, AQuantizedRouterLeavesItsOtherTensorsToTheHost) {
  Sketch sketch(kBlockFp8);
  sketch.scaled("mlp.gate", E4M3, {8, 256}, "weight_scale_inv", {1, 2});
  sketch.set("mlp.gate.e_score_correction_bias", F32, {8}).set("mlp.gate.tid2eid", I64, {16, 2});
  EXPECT_THAT(sketch.values("mlp.gate"), Each(0.5F));
  EXPECT_THAT(sketch.open().unquantized_tensors(),
              ElementsAre("mlp.gate.e_score_correction_bias", "mlp.gate.tid2eid"));
}

TEST(CacheScales, AreFoundInEverySpelling) {
  for (const auto& [key, value] : {std::pair("k_scale", "v_scale"),
                                   {"k_proj.k_scale", "v_proj.v_scale"},
                                   {"qkv_proj.k_scale", "qkv_proj.v_scale"},
                                   {"k_proj.output_scale", "v_proj.output_scale"},
                                   {"kv_scale", "kv_scale"}}) {
    Sketch sketch(R"("quant_method": "fp8")");
    sketch.scaled("attn.k_proj", E4M3, {8, 8}, "weight_scale", {});
    sketch.set(text("attn.{}", key), F32, {}, {2}).set(text("attn.{}", value), F32, {1}, {3});
    const Checkpoint stored = sketch.open();
    const KvScales scales = stored.kv_scales("attn").value();
    EXPECT_THAT(scales.key, ElementsAre(std::string_view(key) == value ? 3 : 2));
    EXPECT_THAT(scales.value, ElementsAre(3));
    EXPECT_TRUE(stored.unquantized_tensors().empty());
    EXPECT_FALSE(stored.kv_scales("attn.k_proj"));
    EXPECT_THAT(stored.weight("attn.k_proj").dequantize(), Each(0.5F));
  }
}

TEST(CacheScales, MayBePerHeadAndMustBePositive) {
  Sketch sketch(R"("quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float"})");
  sketch.set("attn.k_scale", BF16, {2, 1, 1}, {1, 2}).set("attn.v_scale", BF16, {2, 1, 1}, {3, 4});
  EXPECT_THAT(sketch.open().kv_scales("attn").value().value, ElementsAre(3, 4));
  EXPECT_ERROR(sketch.set("attn.k_scale", F32, {}, {0}).open().kv_scales("attn"),
               "attn.k_scale: element 0 is 0");
  EXPECT_ERROR(sketch.set("attn.k_scale", F32, {2, 8}).open(), "one for each head");
}

TEST(CacheScales, OfAnotherKindGoToTheHost) {
  for (const std::string& settings :
       {std::string(), with(kNvfp4, R"("kv_cache_quant_algo": "NVFP4")"),
        std::string(
            R"("quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "int"})")}) {
    const Checkpoint stored =
        Sketch(settings).set("a.k_scale", F32, {}).set("a.v_scale", F32, {}).open();
    EXPECT_FALSE(stored.kv_scales("a"));
    EXPECT_THAT(stored.unquantized_tensors(), ElementsAre("a.k_scale", "a.v_scale"));
  }
}

}  // namespace
}  // namespace sprat
