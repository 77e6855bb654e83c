// Damaged copies of the samples either load or throw an `Error`. Sanitizers make the most of this.

#include <random>

#include "checkpoint/folders.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/sketch.h"

namespace sprat {
namespace {

class Mutation : public testing::Test {
 protected:
  static constexpr int kRounds = 60;

  size_t below(size_t count) { return random_() % count; }

  /// Reads all that a checkpoint offers.
  template <class Opener>
  void attempt(const Opener& open) {
    try {
      const Checkpoint stored = open();
      for (const std::string& module : stored.modules()) {
        const Weight weight = stored.weight(module);
        weight.slice({weight.rows() - 1, weight.rows()}, {0, weight.columns()}).dequantize();
        EXPECT_THAT(std::ssize(stored.bias(module)), testing::AnyOf(0, weight.rows()));
      }
      stored.kv_scales("model.layers.0.self_attn");
      ++loaded_;
      for (const std::string& prefix : stored.expert_layers()) stored.experts(prefix);
    } catch (const Error&) {
      ++refused_;
    }
  }

  void TearDown() override {
    EXPECT_GT(loaded_, 20);
    EXPECT_GT(refused_, 20);
  }

  /// Replaces the value of some key.
  void mutate_setting(std::string& json) {
    constexpr std::string_view kValues[] = {"null",
                                            "0",
                                            "-1",
                                            "1",
                                            "2",
                                            "3",
                                            "8",
                                            "16",
                                            "1e30",
                                            "NaN",
                                            "9223372036854775807",
                                            "true",
                                            "false",
                                            "\"\"",
                                            "\"group\"",
                                            "\"float\"",
                                            "[]",
                                            "[0, 0]",
                                            "{}"};
    const size_t colon = json.find("\": ", below(json.size()));
    if (colon == std::string::npos) return;
    json.replace(colon + 3, json.find_first_of(",\n", colon) - colon - 3,
                 kValues[below(std::size(kValues))]);
  }

  /// Gives the tensor another type, shape or byte, in memory of exactly its size.
  void mutate_tensor(Tensor& tensor) {
    const std::vector<std::byte> original(tensor.data, tensor.data + tensor.nbytes());
    std::vector<int64_t>& shape = tensor.shape;
    switch (below(6)) {
      case 0: tensor.dtype = static_cast<DType>(below(static_cast<int>(Bool) + 1)); break;
      case 1: std::ranges::reverse(shape); break;
      case 2: shape.resize(below(5), 1); break;
      case 3:
        if (!shape.empty()) shape[below(shape.size())] = static_cast<int64_t>(below(34));
        break;
      default: break;
    }
    std::vector<std::byte> bytes(tensor.nbytes());
    std::copy_n(original.begin(), std::min(original.size(), bytes.size()), bytes.begin());
    if (!bytes.empty()) bytes[below(bytes.size())] = static_cast<std::byte>(below(256));
    const std::string name = tensor.name;
    tensor = Tensor::owning(tensor.dtype, shape, std::move(bytes));
    tensor.name = name;
  }

 private:
  /// The same every time, unless --gtest_random_seed says otherwise.
  std::mt19937 random_{static_cast<uint32_t>(GTEST_FLAG_GET(random_seed))};
  int loaded_ = 0;
  int refused_ = 0;
};

TEST_F(Mutation, OfFileHeaders) {
  const ScratchFolder folder(kSamples / "ct-mixed-precision");
  const std::string original = read_file(folder.path() / "model.safetensors");
  const size_t header_end = original.find("}}") + 2;
  for (int round = 0; round < 20 * kRounds; ++round) {
    std::string file = original;
    constexpr std::string_view kCharacters = "0123456789-\"{}[],:e\\\xFF";
    file[below(round % 8 == 0 ? file.size() : header_end)] = kCharacters[below(kCharacters.size())];
    if (round % 16 == 1) file.resize(below(file.size()));
    folder.write("model.safetensors", file);
    attempt([&] { return Checkpoint(folder.path()); });
  }
}

TEST_F(Mutation, OfSettingsAndTensors) {
  for (const fs::path& folder : folders_in(kSamples)) {
    const std::string config = read_file(folder / "config.json");
    const std::vector<Tensor> tensors = checkpoint::read_model_tensors(checkpoint::Folder(folder));
    for (int round = 0; round < kRounds; ++round) {
      std::string changed_config = config;
      std::vector<Tensor> changed = tensors;
      if (round % 3 != 0) mutate_setting(changed_config);
      if (round % 3 != 1) mutate_tensor(changed[below(changed.size())]);
      attempt([&] { return Checkpoint(changed_config, changed); });
    }
  }
}

}  // namespace
}  // namespace sprat
