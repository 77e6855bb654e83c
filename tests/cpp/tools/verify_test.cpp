#include "sprat/verify.h"

#include "sprat/quantize_model.h"
#include "support/paths.h"
#include "tools/saved.h"

namespace sprat {
namespace {

class Verifying : public test::OnEachPath {};
SPRAT_ON_PATHS(Verifying, test::all_paths());

TEST_P(Verifying, SoundModelsHaveNoFaults) {
  const Saved experts(plain_model());
  for (const fs::path& folder : {kSamples / "gptq-4bit-g32-actorder-asym",
                                 kSamples / "ct-w8a8-int8-dynamic", experts.path()}) {
    for (const Activations mode : {Activations::Auto, Activations::Declared}) {
      const Verification found = verify(folder, {.device = device(), .activations = mode});
      EXPECT_THAT(found.faults, IsEmpty());
      ASSERT_THAT(found.kernels, SizeIs(8));
      // Outputs are bf16, so a check that compares anything finds about 2^-9.
      for (const KernelCheck& check : found.kernels) EXPECT_GT(check.error, 5e-4) << check.name;
    }
  }
}

TEST(Verify, FindsEveryDamagedValue) {
  Sketch sketch(kGptq);
  for (const char* name : {"a", "b", "c", "sound"}) sketch.gptq(name, 8, 256, 2);
  sketch.set("a.scales", F16, {2, 8}, {1, 1, 1, INFINITY}).set("b.g_idx", I32, {256}, {0, 2});
  sketch.set("c.bias", F16, {8}, {NAN}).set("d.weight", F16, {8, 8}, {1, 2, NAN});
  sketch.set("embed.weight", F16, {8, 8}, {1, INFINITY}).set("norm.weight", F32, {4}, {1, 1, NAN});
  sketch.set("attn.mask", F32, {4}, {-INFINITY}).set("attn.k_scale", F32, {}, {0});
  const Verification found = verify(Saved(sketch.set("attn.v_scale", F32, {})).path());
  EXPECT_THAT(found.faults, ElementsAre(HasSubstr("attn.k_scale: element 0 is 0"),
                                        HasSubstr("norm.weight: element 2 is nan"),
                                        HasSubstr("a.scales: the scale of row 3, group 0 is inf"),
                                        HasSubstr("b: input 1 has group index 2"),
                                        HasSubstr("c.bias: element 0 is nan"),
                                        HasSubstr("d: the weight at row 0, column 2 is nan"),
                                        HasSubstr("embed: the weight at row 0, column 1 is inf")));
  EXPECT_THAT(found.kernels, ElementsAre(testing::Field(&KernelCheck::name, "sound")));

  Sketch fp8(kBlockFp8);
  fp8.scaled("m", E4M3, {8, 128}, "weight_scale_inv", {1, 1})
      .set("m.weight", E4M3, {8, 128}, {1, NAN});
  EXPECT_THAT(verify(Saved(fp8).path()).faults, ElementsAre(HasSubstr("row 0, column 1 is NaN")));
}

TEST(Verify, FindsScalesThatAreFiniteAndOverflow) {
  Sketch sketch(kBlockFp8);
  sketch.set("m.weight", E4M3, {8, 128}, {448}).set("m.weight_scale_inv", F32, {1, 1}, {3e38});
  EXPECT_THAT(verify(Saved(sketch).path()).faults, ElementsAre(HasSubstr("m: the kernel")));
}

TEST(Verify, NamesEveryMissingShard) {
  const ScratchFolder scratch;
  const fs::path out = scratch.path() / "out";
  const std::vector<std::string> files =
      quantize_model(Saved(plain_model()).path(), out, {.scheme = "fp8", .shard_bytes = 100'000})
          .files;
  fs::remove(out / files.at(0));
  fs::resize_file(out / files.at(2), 5000);
  EXPECT_THAT(verify(out).faults, ElementsAre(HasSubstr(files[0] + ": this shard is missing"),
                                              HasSubstr(files[2] + ": the file is truncated")));
}

TEST(Verify, ComparesWithTheOriginal) {
  const auto model = [](const std::vector<double>& a, const std::vector<double>& b,
                        const char* last) {
    Sketch sketch("");
    sketch.set("a.weight", F32, {2, 2}, a).set("b.weight", F32, {64, 64}, b);
    return sketch.set(last, F32, {2, 2});
  };
  const Saved original(model({3, 0, 4, 12}, uneven_values(1), "lost.weight"));
  const Saved changed(model({3, 0, 4, 6}, uneven_values(1, 991), "new.weight"));
  const Verification found = verify(changed.path(), {.original = original.path()});
  ASSERT_THAT(found.weights, SizeIs(2));
  EXPECT_EQ(found.weights[0].name, "b");
  EXPECT_NEAR(found.weights[1].error, 6.0 / 13, 1e-9);
  EXPECT_NEAR(found.weights[1].rescaled_error, 0, 1e-6);  // One column was halved.
  EXPECT_THAT(found.faults, ElementsAre(HasSubstr("b: does not resemble"),
                                        HasSubstr("new: the original has no such matrix"),
                                        HasSubstr("lost: this matrix of the original is missing")));
}

}  // namespace
}  // namespace sprat
