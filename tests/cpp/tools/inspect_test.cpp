#include "sprat/inspect.h"

#include "core/arithmetic.h"
#include "sprat/linear.h"
#include "sprat/moe.h"
#include "support/paths.h"
#include "support/schemes.h"
#include "support/weights.h"
#include "tools/layer_preview.h"
#include "tools/saved.h"

namespace sprat {
namespace {

const LayerGroup& group_of(const Inspection& found, std::string_view pattern) {
  const auto group = std::ranges::find(found.groups, pattern, &LayerGroup::pattern);
  if (group == found.groups.end()) fail("no group {}", pattern);
  return *group;
}

class Previews : public test::OnEachPath {};
SPRAT_ON_PATHS(Previews, test::all_paths());

TEST_P(Previews, AreOfTheLayersThatWouldBeBuilt) {
  int compared = 0;
  for (const fs::path& folder : folders_in(kSamples)) {
    const Checkpoint stored(folder);
    const Inspection found = inspect(folder, {.device = device()});
    EXPECT_EQ(found.dialect, stored.dialect());
    for (const LayerGroup& group : found.groups) {
      if (std::ranges::count(stored.modules(), group.pattern) == 0 ||
          group.pattern.find(".experts.") != std::string::npos) {
        continue;
      }
      SCOPED_TRACE(folder / group.pattern);
      const Weight weight = stored.weight(group.pattern);
      EXPECT_EQ(to_string(group.scheme), to_string(weight.scheme()));
      EXPECT_EQ(std::tuple(group.rows, group.columns, group.bytes),
                std::tuple(weight.rows(), weight.columns(), weight.nbytes()));
      const Linear layer(weight, {.device = device()});
      ASSERT_THAT(group.kernels, SizeIs(2));
      for (const auto& [tokens, activations, kernel] : group.kernels) {
        EXPECT_EQ(kernel, layer.launches(tokens).front().kernel);
        EXPECT_EQ(activations, layer.launches(tokens).front().activations);
      }
      ++compared;
    }
  }
  EXPECT_GT(compared, 30);
}

TEST_P(Previews, HaveTheMemoryOfTheFirstRank) {
  const Saved model(plain_model());
  const Checkpoint stored(model.path());
  const Inspection found =
      inspect(model.path(), {.device = device(), .tensor_parallel = 4, .expert_parallel = 2});
  ASSERT_THAT(found.refusals, IsEmpty());
  const std::vector<Expert> experts = stored.experts("layers.1.mlp.experts").experts;
  const Moe share(std::array{experts[0].slice({0, 128}), experts[1].slice({0, 128})},
                  {.device = device()});
  EXPECT_EQ(found.memory.experts, share.nbytes());
  EXPECT_EQ(group_of(found, "layers.*.mlp.experts.*.up_proj").kernels.front().kernel,
            share.launch(1, 4).kernel);

  const auto packed = [&](std::string_view module, int64_t rows, int64_t columns) {
    return Linear(stored.weight(module).slice({0, rows}, {0, columns}), {.device = device()})
        .nbytes();
  };
  // Two key heads serve four ranks, and every rank has the router.
  EXPECT_EQ(found.memory.linear,
            2 * packed("layers.0.q_proj", 50, 128) + 2 * packed("layers.0.k_proj", 32, 128) +
                packed("layers.0.mlp.down_proj", 128, 64) + packed("lm_head", 40, 128));
  EXPECT_EQ(found.memory.other, 40 * 128 * 2 + (2 + 4) * 128 * 2);
}

TEST_P(Previews, CountScalesThatRowsShareAndThoseThatTheyDoNot) {
  test::Dice dice(1);
  for (const int64_t block_rows : {1, 32, 128}) {
    Scheme scheme = test::schemes::kFp8Block;
    scheme.block_rows = block_rows;
    const Weight weight = test::random_weight(dice, scheme, 256, 512);
    const tools::Matrix matrix{"up", {weight.rows(), weight.columns(), weight.scheme()}};
    EXPECT_EQ(
        tools::preview_linear(matrix, tools::Json::parse("{}", ""), {.device = device()}).bytes,
        Linear(weight, {.device = device()}).nbytes())
        << block_rows;
  }
}

TEST(Inspect, TellsApartLayersOfOneNameAndTwoSchemes) {
  Sketch sketch(kGptq);
  for (const int layer : {0, 1, 2, 5}) sketch.gptq(text("h.{}.up", layer), 8, 128, 1);
  for (const int layer : {3, 4}) sketch.set(text("h.{}.up.weight", layer), F16, {8, 128});
  const Inspection found = inspect(Saved(sketch).path());
  EXPECT_EQ(group_of(found, "h.{0-2,5}.up").count, 4);
  EXPECT_EQ(group_of(found, "h.{3-4}.up").bytes, 2 * 8 * 128 * 2);
}

TEST(Inspect, NeedsOnlyTheHeadsOfTheFiles) {
  const auto summary = [](const Inspection& found) {
    std::string lines = text("{} {} {} {}", found.dialect, found.bytes, found.memory.total(),
                             found.refusals.size());
    for (const LayerGroup& group : found.groups) {
      lines +=
          text("\n{} {} {} {}", group.pattern, to_string(group.scheme), group.rows, group.columns);
    }
    return lines;
  };
  for (const fs::path& folder : folders_in(kSamples)) {
    FileHeads heads;
    for (const auto& file : fs::directory_iterator(folder)) {
      const std::string content = read_file(file);
      const bool is_json = file.path().extension() == ".json";
      const size_t head = is_json ? content.size() : 8 + load_unaligned<uint64_t>(content.data());
      heads[file.path().filename()] = {content.substr(0, head), std::ssize(content)};
    }
    EXPECT_EQ(summary(inspect_heads("org/model", heads)), summary(inspect(folder)));
    heads["model.safetensors"].size -= 1;
    EXPECT_THAT(inspect_heads("org/model", heads).refusals,
                ElementsAre(HasSubstr("org/model/model.safetensors: the file is truncated")));
  }
}

TEST(Inspect, ListsEveryRefusalBesideTheLayersThatRun) {
  Sketch sketch(kGptq);
  for (const char* name : {"a", "b", "c"}) sketch.gptq(name, 8, 128, 1);
  const Inspection found = inspect(Saved(sketch.drop("a.scales").set("c.extra", F16, {1})).path());
  EXPECT_THAT(found.refusals,
              ElementsAre(HasSubstr("a.scales is missing"), HasSubstr("c.extra: unknown tensor")));
  EXPECT_THAT(found.groups, ElementsAre(testing::Field(&LayerGroup::pattern, "b")));

  EXPECT_THAT(inspect(Saved(Sketch(R"("quant_method": "quark")")).path()).refusals,
              ElementsAre(HasSubstr("quark")));
  const Saved lacking(plain_model().drop("layers.1.mlp.experts.2.up_proj.weight"));
  EXPECT_THAT(inspect(lacking.path(), {.tensor_parallel = 3}).refusals,
              ElementsAre(HasSubstr("num_attention_heads is 4, needed a multiple"),
                          HasSubstr("experts.2: the up projection is missing")));
  EXPECT_ERROR(inspect(lacking.path(), {.tensor_parallel = 4, .expert_parallel = 3}),
               "one to divide the other");
}

}  // namespace
}  // namespace sprat
