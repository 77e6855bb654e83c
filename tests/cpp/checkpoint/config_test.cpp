#include <cmath>

#include "checkpoint/json.h"
#include "checkpoint/patterns.h"
#include "checkpoint/sketch.h"

namespace sprat {
namespace {

using checkpoint::Json;
using checkpoint::Patterns;

Sketch gptq_under(std::string config) {
  Sketch sketch("");
  sketch.config = std::move(config);
  return sketch.gptq("m", 8, 256, 2);
}

TEST(Config, ReadsTheSameHoweverItWasSaved) {
  for (const std::string& config : {
           text("\xEF\xBB\xBF{{\r\n\t\"quantization_config\": {{{}}}\r\n}}\r\n", kGptq),
           text(R"({{"limits": [-Infinity, Infinity, NaN], "quantization_config": {{{}}}}})",
                kGptq),
           text(R"({{"text_config": {{"quantization_config": {{{}}}}}}})", kGptq),
           text(R"({{"quantization_config": null, "compression_config": {{{}}}}})", kGptq),
           Sketch(with(kGptq, R"("quant_method": "GPTQ", "group_size": 128.0)")).config,
           Sketch(with(kGptq, R"("sym": null, "meta": null, "dynamic": null, "format": null)"))
               .config,
       }) {
    const Sketch sketch = gptq_under(config);
    EXPECT_THAT(sketch.values(), Each(0.5F)) << config;
    EXPECT_EQ(sketch.open().config(), config.substr(config.find('{')));
  }
}

TEST(Config, NonFiniteNumbersKeepTheirValuesAndStringsTheirText) {
  const Json json = Json::parse(R"({"a": "NaN \" null\\", "b": [null, NaN, -Infinity]})", "f");
  EXPECT_EQ(json["a"].string(), R"(NaN " null\)");
  const std::vector<Json> items = json["b"].items();
  EXPECT_FALSE(items.at(0));
  EXPECT_TRUE(std::isnan(items.at(1).number(0)));
  EXPECT_EQ(items.at(2).number(0), -INFINITY);
}

TEST(Config, ErrorsNameTheFileAndTheKey) {
  EXPECT_ERROR(gptq_under("{\n\"a\": 1,\n}").open(),
               "config.json: needed JSON in UTF-8, found a parse error at line 3");
  EXPECT_ERROR(gptq_under(R"({"a": 1e999})").open(), "config.json: needed JSON");
  EXPECT_ERROR(gptq_under(R"({"quantization_config": "gptq"})").open(),
               "config.json: quantization_config is \"gptq\", needed an object");
  EXPECT_ERROR(Sketch(with(kGptq, R"("bits": "four")")).open(),
               "config.json: quantization_config.bits is \"four\", needed an integer");
  EXPECT_ERROR(Sketch(R"("quant_method": "gptq")").open(), "quantization_config.bits is missing");
}

TEST(Config, SideFilesDeclareAndFillIn) {
  Sketch sketch = gptq_under("{}");
  sketch.side_files["quantize_config.json"] =
      R"({"bits": 4, "group_size": 128, "format": "gptq_v2"})";
  EXPECT_THAT(sketch.values(), Each(1.0F));
  sketch.config = Sketch(kGptq).config;
  EXPECT_THAT(sketch.values(), Each(1.0F));
  sketch.config = Sketch(with(kGptq, R"("checkpoint_format": "gptq")")).config;
  EXPECT_ERROR(sketch.open(),
               "quantize_config.json: format is \"gptq_v2\", needed the same format");
}

TEST(Config, SideFilesMayDeclareAwq) {
  for (const auto& file : std::map<std::string, std::string>{
           {"quant_config.json", R"({"w_bit": 4, "q_group_size": 128, "version": "GEMM"})"},
           {"quantize_config.json", R"({"bits": 4, "method": "awq", "format": "gemm"})"}}) {
    EXPECT_EQ(Checkpoint("{}", {}, {file}).dialect(), "awq");
  }
}

TEST(Config, WhatCannotRunIsRefusedByName) {
  const std::string awq = R"("quant_method": "awq")";
  const std::string round = R"("quant_method": "auto-round", "bits": 4, "group_size": 128)";
  const std::string tensors = one_group(R"("num_bits": 8)");
  const std::pair<std::string, std::string> cases[] = {
      {R"("quant_method": "bitsandbytes")", "bitsandbytes"},
      {R"("load_in_4bit": true)", "bitsandbytes"},
      {R"("quant_method": "quark")", "quark"},
      {R"("quant_method": "exl3", "bits": 4)", "exl3"},
      {with(kGptq, R"("bits": 5)"), "bits is 5"},
      {with(kGptq, R"("group_size": 0)"), "group_size is 0"},
      {with(kGptq, R"("pack_dtype": "int16")"), "pack_dtype"},
      {with(kGptq, R"("format": "gptq_p")"), "gptq_p"},
      {with(kGptq, R"("checkpoint_format": "bitblas")"), "bitblas"},
      {with(kGptq, R"("format": "qqq")"), "qqq"},
      {with(kGptq, R"("rotation": "hadamard")"), "rotated"},
      {with(kGptq, R"("dynamic": {"+:(": {}})"), "not a regular expression"},
      {with(awq, R"("version": "gemv_fast")"), "gemv_fast"},
      {with(awq, R"("version": "marlin")"), "marlin"},
      {with(awq, R"("backend": "llm-awq")"), "llm-awq"},
      {with(awq, R"("bits": 8)"), "bits is 8"},
      {with(round, R"("data_type": "mx_fp")"), "mx_fp"},
      {with(round, R"("act_bits": 8)"), "act_bits"},
      {with(round, R"("extra_config": {"m": {"act_bits": 4}})"), "m.act_bits"},
      {with(round, R"("rotation_config": {"size": 32})"), "rotation_config"},
      {with(round, R"("packing_format": "auto_round", "model_free": true, "sym": false)"),
       "model_free"},
      {with(tensors, R"("transform_config": {"config_groups": {}})"), "transform_config"},
      {with(tensors, R"("sparsity_config": {"format": "sparse-24-bitmask"})"), "sparsity"},
      {with(tensors, R"("format": "sparse-bitmask")"), "sparse-bitmask"},
      {with(tensors, R"("format": "marlin-24")"), "marlin-24"},
      {one_group(R"("num_bits": 4)", R"("num_bits": 4, "dynamic": true)"),
       "8 bits for integer inputs"},
      {one_group(R"("num_bits": 8)", R"("strategy": "channel")"), "tensor for static inputs"},
      {with(kBlockFp8, R"("fmt": "e5m2")"), "e5m2"},
      {with(kBlockFp8, R"("weight_block_size": [128])"), "weight_block_size"},
      {with(kNvfp4, R"("quant_algo": "NVFP4_SVD")"), "NVFP4_SVD"},
      {with(kNvfp4, R"("quant_algo": "W4A8_NVFP4_FP8")"), "W4A8_NVFP4_FP8"},
      {with(kNvfp4, R"("quantized_layers": {"m": {"quant_algo": "W4A8_MXFP4_FP8"}})"),
       "W4A8_MXFP4_FP8"},
  };
  for (const auto& refusal : cases) EXPECT_ERROR(Sketch(refusal.first).open(), refusal.second);
  EXPECT_ERROR(Sketch(R"("bits": 4)", R"("quantization": {"bits": 4})").open(), "MLX");
}

TEST(Patterns, FollowPython) {
  const Json origin = Json::parse("{}", "f");
  Patterns from_start(Patterns::Anchor::Start);
  from_start.add(R"(mlp|up)", origin);
  from_start.add(R"((?!.*shared)(?P<rest>.*)\d\.up$)", origin);
  EXPECT_EQ(from_start.first_match("mlp.0.up"), 0U);
  EXPECT_EQ(from_start.first_match("x.mlp.0.up"), 1U);
  EXPECT_EQ(from_start.first_match("shared.0.up"), std::nullopt);
  Patterns anywhere(Patterns::Anchor::None);
  anywhere.add("mlp", origin);
  EXPECT_EQ(anywhere.first_match("x.mlp.0.up"), 0U);
}

TEST(Patterns, OnePerModuleKeepsTheirOrder) {
  const Json origin = Json::parse("{}", "f");
  Patterns patterns(Patterns::Anchor::Start);
  for (int i = 0; i < 5000; ++i) patterns.add(text(R"(.*layers\.{}\.up$)", i), origin);
  patterns.add(".*(up|down)", origin);
  EXPECT_EQ(patterns.first_match("model.layers.4321.up"), 4321U);
  EXPECT_EQ(patterns.first_match("model.layers.4321.up_too"), 5000U);
}

TEST(Patterns, HaveLimits) {
  const Json origin = Json::parse("{}", "f");
  Patterns patterns(Patterns::Anchor::Start);
  patterns.add("(.*)*(.*)*[0-9]{2}$", origin);
  EXPECT_ERROR(patterns.first_match(std::string(60, 'a')), "gave up matching");
  for (size_t i = 1; i < Patterns::kMaxScanned; ++i) patterns.add("a|b", origin);
  EXPECT_ERROR(patterns.add("a|b", origin), "limit of 1024");
}

}  // namespace
}  // namespace sprat
