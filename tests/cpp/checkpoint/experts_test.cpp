// Stacked experts: two of them, each with a hidden size of 2 and a width of 2 unless stated.

#include <numeric>

#include "checkpoint/sketch.h"

namespace sprat {
namespace {

std::vector<double> counting(int count) {
  std::vector<double> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

Sketch stacked(Sketch sketch, DType dtype, bool transposed) {
  sketch.set("e.gate_up_proj", dtype, {2, transposed ? 2 : 4, transposed ? 4 : 2}, counting(16));
  return sketch.set("e.down_proj", dtype, {2, 2, 2}, counting(8));
}

TEST(StackedExperts, PlainOnesStayWithTheHostAndHaveWeightsToo) {
  const Sketch sketch = stacked(Sketch(""), BF16, false);
  EXPECT_THAT(sketch.open().unquantized_tensors(), ElementsAre("e.down_proj", "e.gate_up_proj"));
  EXPECT_THAT(sketch.values("e.1.gate_proj"), ElementsAre(8, 9, 10, 11));
  EXPECT_THAT(sketch.values("e.1.up_proj"), ElementsAre(12, 13, 14, 15));
  EXPECT_THAT(sketch.values("e.1.down_proj"), ElementsAre(4, 5, 6, 7));
  for (const char* name : {"e.2.up_proj", "e.-1.up_proj", "e.01.up_proj", "e.0.w1"}) {
    EXPECT_ERROR(sketch.weight(name), "no module");
  }
}

TEST(StackedExperts, ShapesTellTransposedOnesEvenIfDownIsSquare) {
  Sketch sketch = stacked(Sketch(R"("quant_method": "fbgemm_fp8")"), E4M3, true);
  sketch.set("e.gate_up_proj_scale", F32, {2, 1, 4}, {1, 1, 1, 1, 1, 1, 1, 10});
  sketch.set("e.down_proj_scale", F32, {2, 2, 1});
  EXPECT_THAT(sketch.open().modules(),
              ElementsAre("e.0.down_proj", "e.0.gate_proj", "e.0.up_proj", "e.1.down_proj",
                          "e.1.gate_proj", "e.1.up_proj"));
  EXPECT_TRUE(sketch.open().unquantized_tensors().empty());
  EXPECT_THAT(sketch.values("e.1.gate_proj"), ElementsAre(8, 12, 9, 13));
  EXPECT_THAT(sketch.values("e.1.up_proj"), ElementsAre(10, 14, 110, 150));
  EXPECT_THAT(sketch.values("e.1.down_proj"), ElementsAre(4, 6, 5, 7));
}

TEST(StackedExperts, GptOssInterleavesRowsAndBiases) {
  Sketch sketch =
      stacked(Sketch(R"("quant_algo": "FP8")", R"("model_type": "gpt_oss")"), E4M3, true);
  sketch.set("e.gate_up_proj_weight_scale", F32, {}, {2})
      .set("e.gate_up_proj_input_scale", F32, {2}, {3, 4});
  sketch.set("e.down_proj_weight_scale", F32, {}).set("e.down_proj_input_scale", F32, {});
  sketch.set("e.gate_up_proj_bias", BF16, {2, 4}, counting(8))
      .set("e.down_proj_bias", BF16, {2, 2}, counting(4));
  EXPECT_THAT(sketch.values("e.0.up_proj"), ElementsAre(2, 10, 6, 14));
  EXPECT_EQ(sketch.weight("e.1.up_proj").scheme().input.scale, 4);
  EXPECT_THAT(sketch.open().bias("e.1.gate_proj"), ElementsAre(4, 6));
  EXPECT_THAT(sketch.open().bias("e.1.up_proj"), ElementsAre(5, 7));
  EXPECT_THAT(sketch.open().bias("e.1.down_proj"), ElementsAre(2, 3));
}

TEST(StackedExperts, ABlockOfScalesMaySpanGateAndUp) {
  Sketch sketch = stacked(Sketch(with(kBlockFp8, R"("weight_block_size": [3, 2])")), E4M3, false);
  sketch.set("e.gate_up_proj_scale_inv", F32, {2, 2, 1}, {1, 10})
      .set("e.down_proj_scale_inv", F32, {2, 1, 1});
  EXPECT_THAT(sketch.values("e.0.up_proj"), ElementsAre(4, 5, 60, 70));
}

TEST(StackedExperts, TransposedNvfp4IsPackedAlongItsInputs) {
  Sketch sketch(R"("quant_algo": "W4A16_NVFP4")");  // A hidden size of 32 and a width of 16.
  sketch.set("e.gate_up_proj", U8, {2, 16, 32}, {0x42}).set("e.down_proj", U8, {2, 8, 32});
  std::vector<double> scales(64, 1);
  scales[32 + 16] = 4;
  sketch.set("e.gate_up_proj_weight_scale", E4M3, {2, 2, 32}, scales);
  sketch.set("e.gate_up_proj_weight_scale_2", F32, {2, 2}, {1, 1, 1, 10});
  sketch.set("e.down_proj_weight_scale", E4M3, {2, 1, 32})
      .set("e.down_proj_weight_scale_2", F32, {});
  EXPECT_THAT(sketch.weight("e.1.up_proj").slice({0, 1}, {14, 18}).dequantize(),
              ElementsAre(10, 20, 40, 80));
  EXPECT_EQ(sketch.weight("e.1.down_proj").columns(), 16);
}

TEST(StackedExperts, DamageIsNamed) {
  const auto fp8 = [] {
    return stacked(Sketch(R"("quant_method": "fp8")"), E4M3, false)
        .set("e.gate_up_proj_scale", F32, {2})
        .set("e.down_proj_scale", F32, {2});
  };
  EXPECT_ERROR(fp8().drop("e.down_proj_scale").open(), "e.down_proj.weight_scale is missing");
  EXPECT_ERROR(fp8().drop("e.down_proj_scale").drop("e.down_proj").open(),
               "e.down_proj is missing");
  EXPECT_ERROR(fp8().set("e.down_proj_scale", F32, {3}).open(), "a first axis of 2 experts");
  EXPECT_ERROR(fp8().set("e.down_proj_shift", F32, {2}).open(), "e.down_proj_shift");
  EXPECT_ERROR(fp8().scaled("e.0.up_proj", E4M3, {2, 2}, "weight_scale", {}).open(),
               "both in a stack");
}

}  // namespace
}  // namespace sprat
