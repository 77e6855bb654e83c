// Variants of FP8, Model Optimizer and SGLang's dialects that the producers' samples do not show.

#include <cmath>

#include "checkpoint/folders.h"
#include "checkpoint/sketch.h"

namespace sprat {
namespace {

constexpr std::string_view kFp8 = R"("quant_method": "fp8")";

Sketch model_optimizer(std::string_view algorithm) {
  return Sketch(text(R"("quant_method": "modelopt", "quant_algo": "{}")", algorithm));
}

TEST(Fp8, ScalesMayBePerTensorOrPerRow) {
  for (const char* suffix : {"weight_scale", "weight_scale_inv"}) {
    for (const std::vector<int64_t>& shape : {std::vector<int64_t>{}, {1}, {3}, {3, 1}}) {
      const Sketch sketch = Sketch(kFp8).scaled("m", E4M3, {3, 4}, suffix, shape);
      EXPECT_THAT(sketch.values(), Each(0.5F));
      EXPECT_EQ(sketch.scheme(), "fp8, e4m3 per token");
    }
  }
  EXPECT_ERROR(Sketch(kFp8).scaled("m", E4M3, {4, 4}, "weight_scale", {2, 2}).open(),
               "the shape [4]");
}

TEST(Fp8, StaticInputsNeedTheirScale) {
  Sketch sketch(with(kFp8, R"("activation_scheme": "static")"));
  EXPECT_ERROR(sketch.scaled("m", E4M3, {3, 4}, "weight_scale", {}).open(),
               "m.input_scale is missing");
  EXPECT_EQ(sketch.set("m.activation_scale", F32, {}, {0.25}).weight().scheme().input.scale, 0.25F);
  sketch.config = Sketch(with(kFp8, R"("activation_scheme": "dynamic")")).config;
  EXPECT_ERROR(sketch.open(), "m.activation_scale: unknown tensor");
}

TEST(Fp8, AFusedTensorKeepsTheScaleOfEachPart) {
  Sketch sketch(kFp8, R"("num_attention_heads": 8, "num_key_value_heads": 2)");
  sketch.set("qkv_proj.weight", E4M3, {384, 1})
      .set("qkv_proj.weight_scale", F32, {3}, {0.01, 0.1, 1});
  std::vector<float> wanted(256, 0.01F);
  wanted.resize(320, 0.1F);
  wanted.resize(384, 1);
  EXPECT_EQ(sketch.values("qkv_proj"), wanted);
  EXPECT_THAT(sketch.set("qkv_proj.weight_scale", F32, {1}, {0.1}).values("qkv_proj"), Each(0.1F));
  EXPECT_ERROR(sketch.scaled("other", E4M3, {384, 1}, "weight_scale", {3}).open(),
               "other.weight_scale");
}

TEST(Fp8, BlockScalesAreExactAndEdgeBlocksPartial) {
  Sketch sketch(kBlockFp8);
  sketch.set("m.weight", E4M3, {576, 256}).set("m.weight_scale_inv", F32, {5, 2}, {0.003});
  EXPECT_THAT(sketch.values(), Each(0.003F));
  const std::vector<float> values =
      sketch.set("m.weight_scale_inv", F32, {5, 2}, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10}).values();
  EXPECT_EQ(values[511 * 256 + 127], 7);
  EXPECT_EQ(values[512 * 256 + 128], 10);
  EXPECT_ERROR(sketch.set("m.weight_scale_inv", F32, {1, 1}).open(), "needed the shape [5, 2]");
}

TEST(Fp8, PowerOfTwoScalesGoByTheirType) {
  Sketch sketch(with(kBlockFp8, R"("scale_fmt": "ue8m0")"));
  sketch.set("m.weight", E4M3, {2, 128});
  for (const auto& [dtype, value] : {std::pair(F32, 0.25), {E8M0, 0.25}, {U8, 125.0}}) {
    EXPECT_THAT(sketch.set("m.weight_scale_inv", dtype, {1, 1}, {value}).values(), Each(0.25F));
    EXPECT_EQ(sketch.scheme(), "fp8-block, e4m3 per group of 128, power-of-two scales");
  }
  Sketch microscaled(R"("quant_method": "mxfp8")");
  microscaled.set("m.weight", E4M3, {2, 64}).set("m.weight_scale_inv", U8, {2, 2}, {127});
  EXPECT_EQ(microscaled.scheme(), "mxfp8, e4m3 per group of 32, power-of-two scales");
}

TEST(Fp8, FbgemmCapsItsInputs) {
  for (const auto& [stated, cap] : {std::pair("null", 1200), {"600.0", 600}, {"Infinity", 0}}) {
    Sketch sketch(text(R"("quant_method": "fbgemm_fp8", "activation_scale_ub": {})", stated));
    sketch.scaled("m", E4M3, {3, 4}, "weight_scale", {3, 1});
    EXPECT_EQ(sketch.weight().scheme().input.max_magnitude, cap);
  }
}

TEST(Fp8, TheConfigTellsFp4ExpertsFromInt4) {
  Sketch fp4(kBlockFp8, R"("expert_dtype": "fp4")");
  fp4.set("m.weight", I8, {1, 64}, {0xF7}).set("m.scale", E8M0, {1, 4});
  EXPECT_THAT(fp4.weight().slice({0, 1}, {0, 2}).dequantize(), ElementsAre(6, -6));
  fp4.config = Sketch(kBlockFp8).config;
  EXPECT_ERROR(fp4.open(), "m.weight: found int8");

  Sketch int4("");
  int4.side_files["hf_quant_config.json"] =
      R"({"quantization": {"quant_algo": "MIXED_PRECISION"}})";
  int4.set("m.weight", I8, {1, 64}, {0xF7}).set("m.weight_scale_inv", F32, {1, 1});
  EXPECT_THAT(int4.weight().slice({0, 1}, {0, 2}).dequantize(), ElementsAre(7, -1));
  EXPECT_EQ(int4.scheme(), "w4afp8, e4m3 per token");
}

TEST(W4afp8, InputScalesGoByEitherName) {
  for (const auto& [projection, alias] :
       {std::pair("gate_proj", "w1"), {"up_proj", "w3"}, {"down_proj", "w2"}}) {
    for (const char* owner : {projection, alias}) {
      const std::string module = text("experts.0.{}", projection);
      Sketch sketch(R"("quant_method": "w4afp8")");
      sketch.scaled(module, I8, {2, 64}, "weight_scale_inv", {2, 1});
      sketch.set(text("experts.0.{}.input_scale", owner), BF16, {1}, {0.25});
      EXPECT_EQ(sketch.weight(module).scheme().input.scale, 0.25F);
      EXPECT_TRUE(sketch.open().unquantized_tensors().empty());
    }
  }
}

TEST(W8a8Int8, InputsAreRoundedOnlyIfDeclared) {
  Sketch sketch("");
  EXPECT_EQ(sketch.scaled("m", I8, {2, 4}, "weight_scale", {2, 1}).scheme(), "int8-channel, none");
  sketch.config = Sketch(R"("quant_method": "w8a8_int8")").config;
  EXPECT_EQ(sketch.scheme(), "w8a8, int8 per token");
  EXPECT_ERROR(sketch.set("m.deq_scale", F32, {2}).open(),
               "m.deq_scale: this is from an Ascend export");
}

TEST(ModelOptimizer, AlgorithmsDeclareTheirInputs) {
  EXPECT_EQ(model_optimizer("FP8_PER_CHANNEL_PER_TOKEN")
                .scaled("m", E4M3, {2, 4}, "weight_scale", {2})
                .scheme(),
            "fp8, e4m3 per token");
  EXPECT_EQ(model_optimizer("W8A16").scaled("m", I8, {2, 4}, "weight_scale", {2}).scheme(),
            "int8-channel, none");
  EXPECT_EQ(model_optimizer("W4A16_AWQ").scaled("m", U8, {1, 128}, "weight_scale", {2, 2}).scheme(),
            "int4-g64, none");
  EXPECT_EQ(model_optimizer("W4A16_NVFP4").nvfp4("m", 2, 32, 1).scheme(), "nvfp4, none");
  EXPECT_EQ(model_optimizer("nvfp4_awq").nvfp4("m", 2, 32, 1).scheme(),
            "nvfp4, e2m1 per group of 16, e4m3 scales");
}

TEST(ModelOptimizer, BlockScalesHaveFourAxesOrNone) {
  Sketch sketch = model_optimizer("fp8_pb_wo");
  sketch.set("m.weight", E4M3, {256, 256}).set("m.weight_scale", F32, {2, 1, 2, 1}, {1, 2, 3, 4});
  EXPECT_THAT(sketch.weight().slice({127, 129}, {127, 129}).dequantize(), ElementsAre(1, 2, 3, 4));
  EXPECT_EQ(sketch.scaled("m", E4M3, {128, 128}, "weight_scale", {}).scheme(), "fp8-block, none");
}

TEST(ModelOptimizer, PreQuantScaleAppliesWhereverItIsStored) {
  Sketch sketch = model_optimizer("W8A8_SQ_PER_CHANNEL");
  sketch.scaled("m", I8, {3, 2}, "weight_scale", {3}).set("m.input_scale", F32, {}, {0.25});
  sketch.set("m.pre_quant_scale", BF16, {2}, {2, 3});
  sketch.set("plain.weight", BF16, {3, 2}).set("plain.pre_quant_scale", BF16, {2}, {2, 3});
  EXPECT_EQ(sketch.scheme(), "w8a8, int8 static");
  for (const char* module : {"m", "plain"}) {
    const Weight weight = sketch.weight(module);
    EXPECT_TRUE(std::ranges::equal(weight.input_scales(), std::vector{2.0F, 3.0F}));
  }
}

TEST(ModelOptimizer, SamplesCarryTheirInputAndCacheScales) {
  const std::string attention = "model.layers.0.self_attn";
  const Checkpoint fp8(kSamples / "modelopt-fp8-kv");
  EXPECT_EQ(fp8.kv_scales(attention).value().key,
            fp8.tensor(attention + ".k_proj.k_scale").to_floats());
  const Checkpoint awq(kSamples / "modelopt-w4a8-awq");
  const Weight down = awq.weight("model.layers.0.mlp.down_proj");
  EXPECT_EQ(down.scheme().input.scale, awq.tensor(down.name() + ".input_scale").to_floats().at(0));
  EXPECT_TRUE(std::ranges::equal(down.input_scales(),
                                 awq.tensor(down.name() + ".pre_quant_scale").to_floats()));
}

TEST(ModelOptimizer, EachModuleKeepsItsGlobalScale) {
  const Sketch sketch = Sketch(kNvfp4).nvfp4("gate", 128, 256, 1e-4).nvfp4("up", 128, 256, 1e-3);
  EXPECT_THAT(sketch.values("gate"), Each(FloatEq(0.2688F)));
  EXPECT_THAT(sketch.values("up"), Each(FloatEq(2.688F)));
}

TEST(ModelOptimizer, DamagedScalesAreNamedAtLoad) {
  const auto expert = [] { return Sketch(kNvfp4).nvfp4("experts.3.w1", 64, 256, 1); };
  EXPECT_ERROR(expert().drop("experts.3.w1.input_scale").open(),
               "experts.3.w1.input_scale is missing");
  EXPECT_ERROR(expert().set("experts.3.w1.input_scale", F32, {}, {0}).weight("experts.3.w1"),
               "experts.3.w1.input_scale: element 0 is 0");
  EXPECT_ERROR(
      expert().set("experts.3.w1.weight_scale_2", F32, {}, {INFINITY}).weight("experts.3.w1"),
      "experts.3.w1.weight_scale_2: element 0 is inf");
  std::vector<double> scales(64 * 16, 1);
  scales[5 * 16 + 3] = NAN;
  EXPECT_ERROR(
      expert().set("experts.3.w1.weight_scale", E4M3, {64, 16}, scales).weight("experts.3.w1"),
      "experts.3.w1.weight_scale: the scale of row 5, group 3");
}

TEST(ModelOptimizer, MixedPrecisionMustCoverEachQuantizedModule) {
  Sketch sketch(with(
      kNvfp4,
      R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {"a.experts": {"quant_algo": "NVFP4"}})"));
  EXPECT_EQ(sketch.nvfp4("a.experts.0.w1", 2, 16, 1).open().modules().size(), 1U);
  EXPECT_ERROR(sketch.nvfp4("a.experts_too", 2, 16, 1).open(),
               "a.experts_too: found quantized tensors");
}

}  // namespace
}  // namespace sprat
