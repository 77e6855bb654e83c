// Variants of compressed-tensors that the producer's samples do not show.

#include "checkpoint/sketch.h"

namespace sprat {
namespace {

constexpr std::string_view kInt4Groups = R"("num_bits": 4, "group_size": 8)";
constexpr std::string_view kFp4Groups =
    R"("num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16)";

TEST(CompressedTensors, FourBitValuesMayTakeAByteEach) {
  Sketch sketch(one_group(R"("num_bits": 4, "group_size": 2, "symmetric": false)"));
  sketch.set("m.weight", I8, {1, 4}, {-8, 7, 0, -1}).set("m.weight_scale", F32, {1, 2}, {1, 2});
  sketch.set("m.weight_zero_point", I8, {1, 2}, {-3, 7});
  EXPECT_THAT(sketch.values(), ElementsAre(-5, 10, -14, -16));
  EXPECT_EQ(sketch.weight().scheme().code, Code::Int4);
  EXPECT_ERROR(sketch.set("m.weight", I8, {1, 4}, {8}).weight(), "values that fit 4 bits");
  EXPECT_ERROR(sketch.drop("m.weight_zero_point").open(), "m.weight_zero_point is missing");
}

TEST(CompressedTensors, OneZeroPointMayServeTheTensor) {
  Sketch sketch(one_group(R"("symmetric": false)"));
  sketch.scaled("m", I8, {3, 2}, "weight_scale", {1}).set("m.weight_zero_point", I8, {1}, {-127});
  EXPECT_THAT(sketch.values(), Each(64));
}

TEST(CompressedTensors, ThreeBitFieldsMayOrMayNotStraddleWords) {
  Sketch sketch(one_group(R"("num_bits": 3, "strategy": "channel")"));
  sketch.set("m.weight_shape", I64, {2}, {1, 32}).set("m.weight_scale", F32, {1, 1});
  std::vector<float> wanted(32, -4);
  wanted[10] = 3;
  EXPECT_EQ(sketch.set("m.weight_packed", I32, {1, 3}, {0xC0000000, 1, 0}).values(), wanted);
  EXPECT_EQ(sketch.set("m.weight_packed", I32, {1, 4}, {0, 7, 0, 0}).values(), wanted);
  EXPECT_ERROR(sketch.set("m.weight_packed", I32, {1, 5}).open(), "needed 3 words on axis 1");
  EXPECT_ERROR(sketch.set("m.weight_shape", I64, {2}, {2, 32}).open(), "m.weight_shape: [2, 32]");
}

TEST(CompressedTensors, PlaceholdersChangeNothing) {
  Sketch sketch(one_group(kInt4Groups));
  sketch.packed("m", 2, 16, 2).set("m.weight_g_idx", I32, {16}, {-1});
  EXPECT_EQ(sketch.set("m.weight_zero_point", I8, {2, 2}, {0}).scheme(), "int4-g8, none");
  EXPECT_ERROR(sketch.set("m.weight_zero_point", I8, {2, 2}, {1}).weight(), "says symmetric");
}

TEST(CompressedTensors, DeclaresInputs) {
  const auto int8 = [](std::string_view inputs) {
    return Sketch(one_group(R"("group_size": -1)", inputs))
        .scaled("m", I8, {2, 64}, "weight_scale", {2, 1});
  };
  EXPECT_EQ(int8(R"("dynamic": true, "strategy": "tensor")").scheme(), "w8a8, int8 per token");
  EXPECT_EQ(int8(R"("dynamic": true, "group_size": 32)").scheme(), "w8a8, int8 per group of 32");
  EXPECT_EQ(int8(R"("dynamic": true, "symmetric": false)").scheme(),
            "w8a8, int8 asymmetric per token");
  Sketch fixed = int8(R"("symmetric": false)");
  EXPECT_ERROR(fixed.open(), "m.input_scale is missing");
  fixed.set("m.input_scale", BF16, {1}, {0.25}).set("m.input_zero_point", I8, {1}, {-5});
  const InputFormat input = fixed.weight().scheme().input;
  EXPECT_EQ(to_string(input), "int8 asymmetric static");
  EXPECT_EQ(input.scale, 0.25F);
  EXPECT_EQ(input.zero_point, -5);
}

TEST(CompressedTensors, MicroscalingHasPowersOfTwo) {
  constexpr std::string_view kArguments = R"("type": "float", "group_size": 32, "dynamic": true)";
  Sketch sketch(one_group(kArguments, kArguments));
  sketch.set("m.weight", E4M3, {2, 64}, {3}).set("m.weight_scale", U8, {2, 2}, {125});
  EXPECT_THAT(sketch.values(), Each(0.75F));
  EXPECT_EQ(sketch.scheme(), "mxfp8, e4m3 per group of 32, power-of-two scales");
  EXPECT_ERROR(sketch.set("m.weight_scale", U8, {2, 2}, {255}).weight(), "m.weight_scale");
}

TEST(CompressedTensors, BlockSizeComesFromTheConfig) {
  Sketch sketch(one_group(R"("type": "float", "strategy": "block", "block_structure": "128x64")"));
  sketch.set("m.weight", E4M3, {130, 1}).set("m.weight_scale", F32, {2, 1}, {1, 2});
  EXPECT_EQ(sketch.values()[127], 1);
  EXPECT_EQ(sketch.values()[128], 2);
}

TEST(CompressedTensors, GlobalScalesAreTheReciprocalsOfModelOptimizers) {
  Sketch sketch(one_group(kFp4Groups, with(kFp4Groups, R"("dynamic": "local")")));
  sketch.set("m.weight_packed", U8, {4, 16}, {0x77}).set("m.weight_scale", E4M3, {4, 2}, {448});
  sketch.set("m.weight_global_scale", F32, {1}, {1024}).set("m.input_global_scale", F32, {1}, {4});
  const Sketch other = Sketch(kNvfp4).nvfp4("m", 4, 32, 0x1p-10);
  EXPECT_THAT(sketch.values(), Each(2.625F));
  EXPECT_EQ(sketch.values(), other.values());
  EXPECT_EQ(sketch.weight().scheme(), other.weight().scheme());
  EXPECT_ERROR(sketch.set("m.weight_global_scale", F32, {1}, {0}).weight(),
               "m.weight_global_scale: element 0 is 0");
}

TEST(CompressedTensors, NamesBeatPatternsWhichBeatClasses) {
  const auto group = [](std::string_view target, int size) {
    return text(R"("{0}": {{"targets": ["{0}"], "weights": {{"num_bits": 4, "group_size": {1}}}}})",
                target, size);
  };
  Sketch sketch(
      text(R"("quant_method": "compressed-tensors", "config_groups": {{{}, {}, {}, {}, {}}})",
           group("Linear", 8), group("re:a", 16), group("re:.*up", 32), group("b.up", 64),
           group("Embedding", 128)));
  const std::map<std::string, int> sizes = {
      {"b.a", 8}, {"a.down", 16}, {"a.up", 32}, {"b.up", 64}, {"embed_tokens", 128}};
  for (const auto& [name, size] : sizes) sketch.packed(name, 2, 256, 256 / size);
  for (const auto& [name, size] : sizes) EXPECT_EQ(sketch.weight(name).scheme().group_size, size);
}

TEST(CompressedTensors, ScalesBesideFloatWeightsAreNeverApplied) {
  for (const char* state : {R"("format": "dense")", R"("quantization_status": "frozen")"}) {
    Sketch sketch(with(one_group(kInt4Groups), state));
    sketch.scaled("m", BF16, {2, 16}, "weight_scale", {2, 2});
    EXPECT_THAT(sketch.values(), Each(1));
    EXPECT_THAT(sketch.open().unquantized_tensors(), ElementsAre("m.weight", "m.weight_scale"));
  }
}

TEST(CompressedTensors, RoundedOutputsAreRefused) {
  Sketch sketch(R"("quant_method": "compressed-tensors", "config_groups": {"g": {
      "weights": {"num_bits": 4, "group_size": 8}, "output_activations": {"dynamic": true}}})");
  EXPECT_ERROR(sketch.packed("m", 2, 16, 2).open(), "output_activations");
}

}  // namespace
}  // namespace sprat
