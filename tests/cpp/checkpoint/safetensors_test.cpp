#include "checkpoint/safetensors.h"

#include <sys/stat.h>

#include "checkpoint/folders.h"
#include "checkpoint/sketch.h"

namespace sprat {
namespace {

std::string entry(std::string_view name, std::string_view shape, int64_t begin, int64_t end,
                  std::string_view dtype = "U8") {
  return text(R"("{}": {{"dtype": "{}", "shape": {}, "data_offsets": [{}, {}]}})", name, dtype,
              shape, begin, end);
}

std::string length_prefix(uint64_t length) {
  return {reinterpret_cast<const char*>(&length), sizeof(length)};
}

std::string safetensors(std::string_view entries, std::string_view data) {
  return text("{}{{{}}}{}", length_prefix(entries.size() + 2), entries, data);
}

class Files : public testing::Test {
 protected:
  Files() { folder.write("config.json", "{}"); }

  Checkpoint open() const { return Checkpoint(folder.path()); }
  Checkpoint open(std::string_view content) const {
    folder.write("model.safetensors", content);
    return open();
  }
  Checkpoint open_shards(std::string_view weight_map) const {
    folder.write("one.safetensors", safetensors(entry("a", "[1]", 0, 1), "1"));
    folder.write("two.safetensors", safetensors(entry("b", "[1]", 0, 1), "2"));
    folder.write("model.safetensors.index.json", text(R"({{"weight_map": {{{}}}}})", weight_map));
    return open();
  }

  ScratchFolder folder;
};

TEST_F(Files, TensorsOutliveTheirCheckpointAndAreNotCopied) {
  const auto [a, b] = [&] {
    const Checkpoint stored = open(safetensors(
        text(R"("__metadata__": {{"format": "pt"}}, {}, {}, {})", entry("b", "[]", 3, 4),
             entry("empty", "[0, 7]", 3, 3), entry("a", "[1, 3]", 0, 3)),
        "wxyz"));
    EXPECT_THAT(stored.unquantized_tensors(), ElementsAre("a", "b", "empty"));
    return std::pair(stored.tensor("a"), stored.tensor("b"));
  }();
  EXPECT_EQ(a.data + 3, b.data);
  EXPECT_EQ(static_cast<char>(*b.data), 'z');
}

TEST_F(Files, Empty) { EXPECT_ERROR(open(""), "model.safetensors: the file is empty"); }
TEST_F(Files, TruncatedInTheLength) { EXPECT_ERROR(open("abc"), "truncated: found 3 bytes"); }
TEST_F(Files, TruncatedInTheHeader) {
  EXPECT_ERROR(open(length_prefix(100) + "{"), "needed 108 for the header");
}
TEST_F(Files, TruncatedInTheData) {
  EXPECT_ERROR(open(safetensors(entry("a", "[4]", 0, 4), "xy")),
               "truncated: found 2 bytes of tensor data, needed 4");
}
TEST_F(Files, HeaderOverTheLimit) {
  EXPECT_ERROR(open(length_prefix(~uint64_t{0}) + "{}"), "over the limit of 100000000");
}
TEST_F(Files, WebPageInPlaceOfTheFile) {
  EXPECT_ERROR(open("<!DOCTYPE html><html></html>"), "not a safetensors file");
}
TEST_F(Files, GitLfsPointer) {
  EXPECT_ERROR(open("version https://git-lfs.github.com/spec/v1\noid sha256:00\n"), "git lfs pull");
}
TEST_F(Files, HeaderIsNotJson) {
  EXPECT_ERROR(open(safetensors("oops", "")), "model.safetensors: needed JSON");
}
TEST_F(Files, HeaderIsNotUtf8) { EXPECT_ERROR(open(safetensors("\"\xFF\": 1", "")), "UTF-8 byte"); }
TEST_F(Files, HeaderIsNotAnObject) {
  EXPECT_ERROR(open(length_prefix(2) + "[]"), "is a list of 0, needed an object");
}
TEST_F(Files, HeaderNestedTooDeeply) {
  EXPECT_ERROR(open(safetensors("\"a\": " + std::string(100'000, '['), "")), "limit of 64");
}
TEST_F(Files, UnknownType) {
  EXPECT_ERROR(open(safetensors(entry("a", "[1]", 0, 1, "F6_E2M3"), "x")),
               "a.dtype is \"F6_E2M3\"");
}
TEST_F(Files, MissingField) {
  EXPECT_ERROR(open(safetensors(R"("a": {"dtype": "U8"})", "")), "a.shape is missing");
}
TEST_F(Files, FractionalExtent) {
  EXPECT_ERROR(open(safetensors(entry("a", "[1, 1.5]", 0, 1), "x")), "a.shape[1] is 1.5");
}
TEST_F(Files, NegativeExtent) {
  EXPECT_ERROR(open(safetensors(entry("a", "[-1, -1]", 0, 1), "x")), "not a possible shape");
}
TEST_F(Files, SizeThatOverflows) {
  EXPECT_ERROR(open(safetensors(entry("a", "[4294967296, 4294967296]", 0, 0), "")),
               "not a possible shape");
}
TEST_F(Files, OffsetsThatDisagreeWithTheShape) {
  EXPECT_ERROR(open(safetensors(entry("a", "[2]", 0, 2, "F16"), "xy")), "needed 4 bytes");
}
TEST_F(Files, NegativeOffset) {
  EXPECT_ERROR(open(safetensors(entry("a", "[2]", -1, 1), "x")), "offsets -1 to 1");
}
TEST_F(Files, Gap) {
  EXPECT_ERROR(open(safetensors(entry("a", "[1]", 1, 2), "xy")), "gap of 1 bytes before a");
}
TEST_F(Files, Overlap) {
  EXPECT_ERROR(open(safetensors(with(entry("a", "[2]", 0, 2), entry("b", "[1]", 1, 2)), "xy")),
               "b overlaps a");
}
TEST_F(Files, StrayBytes) {
  EXPECT_ERROR(open(safetensors(entry("a", "[1]", 0, 1), "xyz")), "2 stray bytes");
}
TEST_F(Files, DuplicateName) {
  EXPECT_ERROR(open(safetensors(with(entry("a", "[1]", 0, 1), entry("a", "[1]", 1, 2)), "xy")),
               "a: found two tensors");
}

TEST_F(Files, NoFolder) { EXPECT_ERROR(Checkpoint(folder.path() / "absent"), "a model's folder"); }
TEST_F(Files, FileInPlaceOfTheFolder) {
  EXPECT_ERROR(Checkpoint(folder.path() / "config.json"), "this is a file");
}
TEST_F(Files, NoConfig) {
  fs::remove(folder.path() / "config.json");
  EXPECT_ERROR(open(), "config.json: cannot read");
}
TEST_F(Files, NoWeights) {
  EXPECT_EQ(Checkpoint::dialect_of(folder.path()), "none");
  EXPECT_ERROR(open(), "found no weights");
}
TEST_F(Files, OnlyPickles) {
  folder.write("pytorch_model.bin", "x");
  EXPECT_ERROR(open(), "pickle");
}
TEST_F(Files, OtherFilesAreNeverRead) {
  folder.write("other.safetensors", "damaged");
  EXPECT_ERROR(open(), "found other.safetensors, needed model.safetensors");
  EXPECT_THAT(open(safetensors(entry("a", "[1]", 0, 1), "x")).unquantized_tensors(),
              ElementsAre("a"));
}
TEST_F(Files, AutoGptqsOwnNameIsReadUnlessThereAreSeveral) {
  folder.write("gptq_model-4bit-128g.safetensors", safetensors(entry("a", "[1]", 0, 1), "x"));
  EXPECT_THAT(open().unquantized_tensors(), ElementsAre("a"));
  folder.write("gptq_model-8bit-128g.safetensors", safetensors(entry("b", "[1]", 0, 1), "x"));
  EXPECT_ERROR(open(), "needed model.safetensors");
}
TEST_F(Files, NamedPipe) {
  ASSERT_EQ(mkfifo((folder.path() / "model.safetensors").c_str(), 0600), 0);
  EXPECT_ERROR(open(), "not a regular file");
}
TEST_F(Files, BrokenLink) {
  fs::create_symlink("absent", folder.path() / "model.safetensors");
  EXPECT_ERROR(open(), "the link's target is missing");
}

TEST_F(Files, ShardsMayBeLinksIntoAHubCache) {
  const ScratchFolder blobs;
  blobs.write("0123", safetensors(entry("c", "[1]", 0, 1), "3"));
  fs::create_symlink(fs::relative(blobs.path() / "0123", folder.path()), folder.path() / "three");
  const Checkpoint stored = open_shards(R"("a": "one.safetensors", "c": "three")");
  EXPECT_THAT(stored.unquantized_tensors(), ElementsAre("a", "c"));
  EXPECT_EQ(static_cast<char>(*stored.tensor("c").data), '3');
}
TEST_F(Files, IndexChoosesBetweenCopiesAndHidesNothing) {
  folder.write("three", safetensors(with(entry("a", "[1]", 0, 1), entry("c", "[1]", 1, 2)), "34"));
  const Checkpoint chosen = open_shards(R"("a": "one.safetensors", "c": "three")");
  EXPECT_EQ(static_cast<char>(*chosen.tensor("a").data), '1');
  EXPECT_THAT(open_shards(R"("c": "three")").unquantized_tensors(), ElementsAre("a", "c"));
}
TEST_F(Files, MissingShard) {
  EXPECT_ERROR(open_shards(R"("c": "three")"), "three: this shard is missing");
}
TEST_F(Files, TensorMissingFromItsShard) {
  EXPECT_ERROR(open_shards(R"("b": "one.safetensors")"), "one.safetensors: b is missing");
}
TEST_F(Files, EmptyIndex) { EXPECT_ERROR(open_shards(""), "needed the shard of each tensor"); }
TEST_F(Files, ShardOutsideTheFolder) {
  const std::string absolute = folder.path() / "one.safetensors";
  const std::string climbing = ".." / folder.path().filename() / "one.safetensors";
  for (const std::string& name : {absolute, climbing, std::string("one.safetensors\\u0000")}) {
    EXPECT_ERROR(open_shards(text(R"("a": "{}")", name)), "needed a file inside the folder");
  }
}

}  // namespace
}  // namespace sprat
