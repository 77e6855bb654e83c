// What would cost more than any real model is refused. Each input is just past its limit.

#include "checkpoint/folders.h"
#include "checkpoint/json.h"
#include "checkpoint/mapped_file.h"
#include "checkpoint/patterns.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/sketch.h"
#include "checkpoint/tensor_table.h"

namespace sprat {
namespace {

/// `pattern` for each number below `count`, with commas between.
std::string numbered(fmt::format_string<const size_t&> pattern, size_t count) {
  std::string list;
  for (size_t i = 0; i < count; ++i) list += (i == 0 ? "" : ",") + text(pattern, i);
  return list;
}

std::vector<Tensor> read_heads(FileHeads heads) {
  return read_model_tensors(checkpoint::Folder("model", std::move(heads)));
}

FileHead with_header(std::string_view members) {
  const uint64_t length = members.size() + 2;
  return {text("{}{{{}}}", std::string_view(reinterpret_cast<const char*>(&length), 8), members)};
}

TEST(Limits, OfOneTensor) {
  const auto read = [](std::string_view name, std::string_view shape) {
    const std::string entry =
        text(R"("{}": {{"dtype": "U8", "shape": [{}], "data_offsets": [0, 0]}})", name, shape);
    return read_heads({{"model.safetensors", with_header(entry)}});
  };
  EXPECT_EQ(read(std::string(512, 'a'), numbered("{:d}", 16)).size(), 1U);
  EXPECT_ERROR(read(std::string(513, 'a'), "0"), "a name of 513 bytes, over the limit of 512");
  EXPECT_ERROR(read("a", numbered("{:d}", 17)),
               "model.safetensors: a.shape is a list of 17, needed at most 16");
}

TEST(Limits, OfTensorsAndShards) {
  const auto read = [](const std::string& weight_map) {
    return read_heads(
        {{"model.safetensors.index.json", {text(R"({{"weight_map": {{{}}}}})", weight_map)}}});
  };
  std::string many(R"("":0)");
  while (many.size() < 5 * checkpoint::kMaxTensors) many += "," + many;
  EXPECT_ERROR(read(many), "index.json: found more tensors than the limit of 2000000");
  EXPECT_ERROR(read(numbered(R"("{0}": "{0}")", checkpoint::kMaxShards + 1)),
               "index.json: found more shards than the limit of 16384");
}

TEST(Limits, OfAFileAreCheckedBeforeItIsRead) {
  const ScratchFolder folder;
  folder.write("config.json", "{");
  fs::resize_file(folder.path() / "config.json", checkpoint::Json::kMaxBytes + 1);
  EXPECT_ERROR(Checkpoint(folder.path()), "config.json: found 256000001 bytes of JSON");
}

TEST(Limits, OfKeysThatEveryModuleWouldSearch) {
  EXPECT_ERROR(Sketch(with(kGptq, numbered(R"("{}": 0)", 1022))).open(),
               "config.json: quantization_config has more keys than the limit of 1024");
}

TEST(Limits, OfOneModule) {
  Sketch module = Sketch(kGptq).gptq("m", 8, 128, 1);
  Sketch stack = Sketch("").set("experts.down_proj", F16, {1, 1, 1});
  for (int i = 0; i < 257; ++i) {
    module.set(text("m.{}", i), F16, {1});
    stack.set(text("experts.up_proj_{}", i), F16, {1, 1, 1});
  }
  EXPECT_ERROR(module.open(), "m.*: found 260 tensors in one module");
  EXPECT_ERROR(stack.open(), "experts.up_proj*: found 257 tensors in one module");
}

TEST(Limits, OfPatternsHoldForEveryPlaceInANameAndForAllNames) {
  using checkpoint::Patterns;
  const checkpoint::Json origin = checkpoint::Json::parse("{}", "f");
  // About 300,000 steps at each of 30 places.
  Patterns searching(Patterns::Anchor::None);
  searching.add("(?:a|a){16}[0-9]", origin);
  EXPECT_ERROR(searching.first_match(std::string(46, 'a')), "gave up matching");

  Patterns patterns(Patterns::Anchor::Start, 1000);
  patterns.add(".*[xy]{2}", origin);
  for (int i = 0; i < 1000; ++i) EXPECT_FALSE(patterns.first_match("the.same.name"));
  const auto try_many = [&] {
    for (int i = 0; i < 1000; ++i) patterns.first_match(text("another.name.{}", i));
  };
  EXPECT_ERROR(try_many(), "gave up matching");
}

TEST(Downloads, ThatStoppedEarlyAreNamedAsSuch) {
  for (const char* config : {"{", R"({"a": [1, 2)", R"({"a": "b)", R"({"a": nu)"}) {
    EXPECT_ERROR(Checkpoint(config, {}), "config.json: the file is truncated");
  }
  EXPECT_ERROR(read_heads({{"model.safetensors", {std::string(100, '\0')}}}),
               "an unfinished download");
}

TEST(MappedFile, KeepsItsBytesWhenItsTablesAreReleasedOrItsPathIsTaken) {
  const ScratchFolder folder;
  folder.write("file", "first");
  const checkpoint::MappedFile file(folder.path() / "file");
  file.release_page_tables();
  EXPECT_EQ(file.bytes(), "first");
  folder.write("file", "other");
  file.release_page_tables();
  EXPECT_EQ(file.bytes(), "first");
}

}  // namespace
}  // namespace sprat
