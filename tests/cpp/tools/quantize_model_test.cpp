#include "sprat/quantize_model.h"

#include <sys/resource.h>

#include <csignal>

#include "sprat/quantize.h"
#include "sprat/thread_pool.h"
#include "tools/saved.h"

namespace sprat {
namespace {

class Writing : public testing::Test {
 protected:
  /// Neither the model nor any part of it.
  void expect_nothing_left() const { EXPECT_TRUE(fs::is_empty(scratch.path())); }

  const Saved model{plain_model()};
  const ScratchFolder scratch;
  const fs::path out = scratch.path() / "out";
};

TEST_F(Writing, EverySchemeReadsBackAsItWasRounded) {
  const Checkpoint original(model.path());
  for (const char* scheme : {"int2-g16", "int3-g32", "int4-g128", "int8-g64", "w8a8", "w4afp8",
                             "fp8", "fp8-weight-only", "fp8-g128", "fp8-block", "mxfp4", "nvfp4"}) {
    SCOPED_TRACE(scheme);
    quantize_model(model.path(), out / scheme, {.scheme = scheme, .shard_bytes = 200'000});
    const Checkpoint written(out / scheme);
    ASSERT_THAT(written.modules(), SizeIs(17));
    for (const std::string& module : written.modules()) {
      const Weight expected = quantize(original.tensor(module + ".weight"), scheme);
      const Weight found = written.weight(module);
      EXPECT_EQ(found.scheme(), expected.scheme()) << module;
      if (std::string_view(scheme) == "nvfp4" && !module.ends_with("down_proj")) continue;
      EXPECT_EQ(found.dequantize(), expected.dequantize()) << module;
    }
    EXPECT_EQ(written.bias("layers.0.q_proj"), original.bias("layers.0.q_proj"));
    for (const std::string& name : written.unquantized_tensors()) {
      EXPECT_EQ(written.tensor(name).to_floats(), original.tensor(name).to_floats());
    }
  }
}

TEST_F(Writing, FusedNvfp4MatricesShareTheLargersGlobalScale) {
  quantize_model(model.path(), out, {.scheme = "nvfp4"});
  const Weight keys = quantize(Checkpoint(model.path()).tensor("layers.0.k_proj.weight"), "nvfp4");
  for (const char* module : {"layers.0.q_proj", "layers.0.k_proj"}) {
    EXPECT_EQ(Checkpoint(out).weight(module).row_scale(0), keys.row_scale(0));
  }
}

TEST_F(Writing, ThreadsShareTheBandsOfALargeMatrix) {
  const Saved large(Sketch("").set("h.0.up.weight", F16, {1000, 768}, uneven_values(0.1)));
  ThreadPool threads({.threads = 3});
  for (const char* scheme : {"int3-g48", "fp8-block", "nvfp4"}) {
    quantize_model(large.path(), out / scheme, {.scheme = scheme, .executor = &threads});
    EXPECT_EQ(Checkpoint(out / scheme).weight("h.0.up").dequantize(),
              quantize(Checkpoint(large.path()).tensor("h.0.up.weight"), scheme).dequantize());
  }
}

TEST_F(Writing, TheFirstOverrideThatMatchesWins) {
  quantize_model(model.path(), out,
                 {.scheme = "int4-g32",
                  .overrides = {{"layers.0.q_proj", "bf16"},
                                {"*q_proj", "fp8"},
                                {"*mlp.*", "mxfp4"},
                                {"lm_head", "w8a8"}}});
  const Checkpoint written(out);
  for (const auto& [module, scheme] : {std::pair("layers.0.q_proj", "bf16"),
                                       {"layers.1.q_proj", "fp8"},
                                       {"layers.1.k_proj", "int4-g32"},
                                       {"layers.1.mlp.experts.3.up_proj", "mxfp4"},
                                       {"layers.1.mlp.gate", "bf16"},
                                       {"lm_head", "w8a8"}}) {
    EXPECT_EQ(to_string(written.weight(module).scheme()), scheme) << module;
  }
}

TEST_F(Writing, ManyExpertsAreTargetedByOnePattern) {
  Sketch sketch("");
  sketch.set("h.0.mlp.experts.up_proj", BF16, {300, 16, 16}).set("h.0.up.weight", BF16, {16, 16});
  sketch.set("h.0.mlp.experts.down_proj", BF16, {300, 16, 16});
  quantize_model(Saved(sketch).path(), out,
                 {.scheme = "fp8", .overrides = {{"*.down_proj", "int4-g16"}}});
  const Checkpoint written(out);
  EXPECT_THAT(written.config(), HasSubstr(R"("re:h\\.\\d+\\.mlp\\.experts\\.\\d+\\.down_proj$")"));
  EXPECT_EQ(to_string(written.weight("h.0.mlp.experts.299.down_proj").scheme()), "int4-g16");
}

TEST_F(Writing, TheConfigKeepsItsValuesAndTheirTypes) {
  quantize_model(model.path(), out, {.scheme = "bf16"});
  EXPECT_THAT(Checkpoint(out).config(),
              testing::EndsWith(
                  "\"vocab_size\": 160,\n  \"limit\": -Infinity,\n  \"theta\": 10000.0\n}\n"));
}

TEST_F(Writing, RefusesBeforeItWrites) {
  const auto write = [&](const QuantizeOptions& options) {
    quantize_model(model.path(), out, options);
  };
  EXPECT_ERROR(write({.scheme = "int5"}), "unknown scheme 'int5'");
  EXPECT_ERROR(write({.scheme = "int4-g256"}), "found 128 inputs");
  EXPECT_ERROR(write({.scheme = "int4-g256"}), "use int4-g128");
  EXPECT_ERROR(write({.scheme = "fp8", .overrides = {{"q_proj", "bf16"}}}),
               "'q_proj' decides no layer");
  EXPECT_ERROR(write({.scheme = "fp8", .overrides = {{"embed*", "fp8"}}}), "decides no layer");
  EXPECT_ERROR(quantize_model(kSamples / "awq-gemm-g128", out, {.scheme = "fp8"}),
               "already quantized (awq)");
  EXPECT_ERROR(
      quantize_model(Saved(Sketch("").set("norm.weight", F32, {2})).path(), out, {.scheme = "fp8"}),
      "no linear layer");
  expect_nothing_left();
}

TEST_F(Writing, NeverOverwrites) {
  scratch.write("file", "mine");
  fs::create_symlink("absent", scratch.path() / "link");
  for (const fs::path& taken :
       {scratch.path() / "file", scratch.path() / "link", model.path() / ""}) {
    EXPECT_ERROR(quantize_model(model.path(), taken, {.scheme = "fp8"}), "exists already");
  }
  const auto take_the_name = [&](int64_t, int64_t) { scratch.write("out", "mine too"); };
  EXPECT_ERROR(quantize_model(model.path(), out, {.scheme = "fp8", .progress = take_the_name}),
               "exists already");
  EXPECT_EQ(read_file(scratch.path() / "file") + read_file(out), "minemine too");
}

TEST_F(Writing, ShowsNoModelUntilItIsWhole) {
  const auto stop_at_the_end = [&](int64_t done, int64_t total) {
    EXPECT_FALSE(fs::exists(out));
    EXPECT_FALSE(fs::exists(folders_in(scratch.path()).at(0) / "config.json"));
    if (done == total) throw std::runtime_error("stop");
  };
  EXPECT_THROW(quantize_model(model.path(), out, {.scheme = "fp8", .progress = stop_at_the_end}),
               std::runtime_error);
  expect_nothing_left();
}

TEST_F(Writing, AFullDiskOrABadValueLeavesNothing) {
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{100'000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  EXPECT_ERROR(quantize_model(model.path(), out, {.scheme = "fp8"}),
               "model.safetensors: cannot write");
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  const Saved damaged(plain_model().set("layers.1.q_proj.weight", BF16, {200, 128}, {1, 2, NAN}));
  for (const char* scheme : {"nvfp4", "bf16"}) {
    EXPECT_ERROR(quantize_model(damaged.path(), out, {.scheme = scheme}), "row 0, column 2 is nan");
  }
  expect_nothing_left();
}

TEST_F(Writing, CopiesOnlyTheModelsOwnFiles) {
  for (const char* name :
       {"tokenizer.json", "LICENSE", "pytorch_model.bin", "quantize_config.json"}) {
    model.write(name, "{}");
  }
  model.write("__init__.py", "");
  EXPECT_THAT(
      quantize_model(model.path(), out / "a", {.scheme = "fp8"}).files,
      ElementsAre("model.safetensors", "LICENSE", "__init__.py", "tokenizer.json", "config.json"));
  scratch.write("private", "not the model's");
  fs::create_symlink(scratch.path() / "private", model.path() / "vocab.txt");
  EXPECT_ERROR(quantize_model(model.path(), out / "b", {.scheme = "fp8"}),
               "vocab.txt: this links to a file in");
}

TEST_F(Writing, FollowsTheLinksOfAHubCache) {
  const fs::path snapshot = scratch.path() / "snapshots/main";
  model.write("vocab.txt", "words");
  fs::create_directories(snapshot);
  fs::copy(model.path(), scratch.path() / "blobs");
  for (const char* name : {"config.json", "model.safetensors", "vocab.txt"}) {
    fs::create_symlink(fs::path("../../blobs") / name, snapshot / name);
  }
  quantize_model(snapshot, out, {.scheme = "fp8"});
  EXPECT_FALSE(fs::is_symlink(out / "vocab.txt"));
  EXPECT_EQ(read_file(out / "vocab.txt"), "words");
}

}  // namespace
}  // namespace sprat
