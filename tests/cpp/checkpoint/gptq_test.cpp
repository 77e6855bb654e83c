// Variants of GPTQ and AutoRound that the producers' samples do not show.

#include "checkpoint/sketch.h"

namespace sprat {
namespace {

/// The zero point of each row, in the first group.
std::vector<uint8_t> zeros_of(const Sketch& sketch) {
  const Weight weight = sketch.weight();
  std::vector<uint8_t> zeros(weight.rows());
  weight.read_zeros({0, weight.rows()}, {0, 1}, zeros.data());
  return zeros;
}

TEST(Gptq, Version1StoresZeroPointsMinusOne) {
  EXPECT_THAT(Sketch(kGptq).gptq("m", 64, 256, 2).values(), Each(0.5F));
  Sketch version_2(with(kGptq, R"("checkpoint_format": "gptq_v2")"));
  version_2.gptq("m", 64, 256, 2).set("m.qzeros", I32, {2, 8}, {0x88888888});
  EXPECT_THAT(version_2.values(), Each(0.5F));
}

TEST(Gptq, OnlyGptqModelBorrowsAcrossFields) {
  const auto zeros = [](std::string_view quantizers) {
    Sketch sketch(with(kGptq, text(R"("meta": {{"quantizer": {}}})", quantizers)));
    return zeros_of(sketch.gptq("m", 8, 128, 1).set("m.qzeros", I32, {1, 1}, {0x7777773F}));
  };
  EXPECT_THAT(zeros("null"), ElementsAre(0, 4, 8, 8, 8, 8, 8, 8));
  EXPECT_THAT(zeros(R"(["optimum:1.23", "gptqmodel:2.0.0"])"), ElementsAre(0, 5, 8, 8, 8, 8, 8, 8));
}

TEST(Gptq, ThreeBitZeroPointsDependOnTheProducersVersion) {
  const auto zeros = [](std::string_view version, const std::vector<double>& words) {
    Sketch sketch(
        with(kGptq, text(R"("bits": 3, "meta": {{"quantizer": "gptqmodel:{}"}})", version)));
    sketch.set("m.qweight", I32, {3, 32}).set("m.scales", F16, {1, 32});
    return zeros_of(sketch.set("m.qzeros", I32, {1, 3}, words));
  };
  EXPECT_THAT(zeros("7.0.0", {-1}), Each(0));
  EXPECT_THAT(zeros("4.2.5", {-1.0 - 0x24924924, -1.0 - 0x92492492, -1.0 - 0x49249249}), Each(7));
}

TEST(Gptq, TheLastGroupMayBeShort) {
  std::vector<double> scales(16, 1);
  std::fill(scales.begin() + 8, scales.end(), 2);
  const std::vector<float> values =
      Sketch(kGptq).gptq("m", 8, 160, 2).set("m.scales", F16, {2, 8}, scales).values();
  EXPECT_EQ(values[127], 1);
  EXPECT_EQ(values[128], 2);
}

TEST(Gptq, TheFirstDynamicRuleInTheFileWins) {
  Sketch sketch(with(
      kGptq,
      R"("dynamic": {"up": {"group_size": 16}, "m.*": {"group_size": 32}, "+:.*": {"group_size": 64}})"));
  sketch.gptq("m.up", 8, 128, 4).gptq("x.up", 8, 128, 2);
  EXPECT_EQ(sketch.scheme("m.up"), "int4-g32, none");
  EXPECT_EQ(sketch.scheme("x.up"), "int4-g64, none");
}

TEST(Gptq, TensorsThatContradictTheConfigAreRefused) {
  const auto under = [](std::string_view more) {
    return Sketch(with(kGptq, more)).gptq("m", 8, 256, 2);
  };
  EXPECT_ERROR(under(R"("group_size": 64)").open(),
               "m.scales: found float16 [2, 8], needed the shape [4, 8]");
  EXPECT_ERROR(under(R"("bits": 8)").set("m.g_idx", I32, {256}).open(),
               "64 rows for 256 inputs of 8 bits");
  EXPECT_ERROR(under(R"("desc_act": true)").open(), "m.g_idx is missing");
  EXPECT_ERROR(under(R"("desc_act": true)").set("m.g_idx", I32, {256}, {0, 2}).weight(),
               "group index 2");
  EXPECT_ERROR(under(R"("quant_method": "awq")").open(), "m.scales");
}

TEST(Gptq, MarlinScalesOfOneGroupHaveTheirOwnOrder) {
  std::vector<double> scales;
  for (int run = 0; run < 64; run += 32) {
    for (int pair = 0; pair < 8; pair += 2) {
      for (const int row : {0, 1, 8, 9, 16, 17, 24, 25}) scales.push_back(run + pair + row);
    }
  }
  Sketch sketch(with(kGptq, R"("group_size": -1, "is_marlin_format": true)"));
  const std::vector<float> values =
      sketch.set("m.B", I32, {1, 128}, {0x99999999}).set("m.s", F16, {1, 64}, scales).values();
  for (int row = 0; row < 64; ++row) EXPECT_EQ(values[16 * row], row);
}

TEST(AutoRound, PackingFormatChoosesTheLayout) {
  const auto packed_as = [](std::string_view format) {
    return Sketch(with(kGptq, text(R"("quant_method": "auto-round", "packing_format": {},
        "extra_config": {{"up": {{"group_size": 64}}, "m.up": {{"group_size": 32}}}})",
                                   format)));
  };
  EXPECT_THAT(packed_as("null").gptq("m", 8, 128, 1).values(), Each(0.5F));
  EXPECT_THAT(packed_as(R"("auto_round")").gptq("m", 8, 128, 1).values(), Each(1.0F));
  EXPECT_THAT(packed_as(R"("auto_round:auto_awq")")
                  .gptq("m", 8, 128, 1)
                  .set("m.qweight", I32, {128, 1}, {0x66666666})
                  .values(),
              Each(-0.5F));
  EXPECT_EQ(packed_as("null").gptq("m.up", 8, 128, 4).scheme("m.up"), "int4-g32, none");
  EXPECT_EQ(packed_as("null").gptq("x.up", 8, 128, 2).scheme("x.up"), "int4-g64, none");
}

}  // namespace
}  // namespace sprat
