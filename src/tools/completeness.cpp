#include "tools/completeness.h"

#include <algorithm>
#include <set>

#include "core/text.h"
#include "quantize/rows.h"

namespace sprat::tools {
namespace {

/// Where a config has `num_layers` too, as LongCat's does, that is what counts the stored blocks.
Json block_count(const Json& config) {
  return config["num_layers"].or_else(config["num_hidden_layers"]).or_else(config["n_layer"]);
}

bool is_in_draft(std::string_view name) {
  const std::vector<std::string_view> parts = parts_of(name);
  return std::ranges::find(parts, "mtp") != parts.end();
}

/// Models compute their masks, positions and frequencies, and only some versions store them.
bool is_parameter(const Inventory& model, const Tensor& tensor) {
  const std::string_view leaf = checkpoint::leaf_of(tensor.name);
  const bool is_mask =
      leaf.find("mask") != std::string_view::npos || (leaf == "bias" && tensor.shape.size() == 4);
  return checkpoint::is_wide_float(tensor.dtype) && !is_mask && !leaf.ends_with("inv_freq") &&
         !leaf.ends_with("_cached") && !model.catalog->is_unapplied_scale(tensor);
}

bool is_blank(const Tensor& tensor) {
  return std::all_of(tensor.data, tensor.data + tensor.nbytes(),
                     [](std::byte byte) { return byte == std::byte{0}; });
}

void compare_other(const Tensor* found, const Tensor& twin) {
  if (found == nullptr) fail("{}: this tensor of the original is missing", twin.name);
  if (found->shape != twin.shape) {
    fail("{}: found the shape {}, but the original has {}", twin.name, to_string(found->shape),
         to_string(twin.shape));
  }
  if (is_blank(*found) && !is_blank(twin)) {
    fail("{}: all its values are zero, and the original's are not", twin.name);
  }
}

}  // namespace

void check_blocks(const Inventory& model) {
  const Json& config = model.config();
  const Json count = block_count(config);
  const int64_t declared = size_or(count, 0);
  // Such models share blocks, or have some without weights.
  if (declared <= 0 || config["num_hidden_groups"] || config["block_configs"]) return;
  std::set<std::string_view> numbers;
  std::set<std::string_view> lists;
  for (const Tensor& tensor : model.catalog->tensors().all()) {
    if (is_in_encoder(tensor.name) || is_in_draft(tensor.name)) continue;
    const std::vector<std::string_view> parts = parts_of(tensor.name);
    const auto block = std::ranges::find_if(parts, is_number);
    if (block == parts.end()) continue;
    numbers.insert(*block);
    lists.emplace(tensor.name.data(), block->data());
  }
  if (numbers.empty()) return;
  for (int64_t block = 0; block < declared; ++block) {
    if (numbers.contains(std::to_string(block))) continue;
    fail("{}: this counts {} blocks, but block {} is not stored", count.place(), declared, block);
  }
  // A draft layer may follow, even where the config has been told not to use it.
  const int64_t drafts = std::max<int64_t>(size_or(config["num_nextn_predict_layers"], 0), 1);
  if (lists.size() == 1 && std::ssize(numbers) - declared > drafts) {
    fail("{}: this counts {} blocks, but {} are stored", count.place(), declared, numbers.size());
  }
}

bool has_tied_head(const Inventory& model) {
  const Json outer = Json::parse(model.config_files.config, "config.json")["tie_word_embeddings"];
  const Json inner = model.config()["tie_word_embeddings"];
  // transformers has left the key out when it is true.
  return outer.boolean(inner.boolean(true)) || inner.boolean(false);
}

ExpectedParts::ExpectedParts(const Inventory& model)
    : blocks_(std::to_string(size_or(block_count(model.config()), 1 << 30))),
      tied_(has_tied_head(model)),
      has_encoder_(
          std::ranges::any_of(model.catalog->tensors().all(), is_in_encoder, &Tensor::name)) {}

bool ExpectedParts::contains(const Matrix& matrix) const {
  return (matrix.role != Role::Head || !tied_) && contains(matrix.name);
}

bool ExpectedParts::contains(std::string_view name) const {
  if (is_in_encoder(name)) return has_encoder_;
  const std::vector<std::string_view> parts = parts_of(name);
  const auto block = std::ranges::find_if(parts, is_number);
  return !is_in_draft(name) && (block == parts.end() || checkpoint::natural_less(*block, blocks_));
}

void compare_biases(const Inventory& model, const Matrix& matrix, const Inventory& original,
                    const Matrix& twin) {
  const std::vector<float> found = model.catalog->bias(matrix.name);
  const std::vector<float> needed = original.catalog->bias(twin.name);
  if (found.size() == needed.size()) return;
  // GPTQ's producers store zeros for a layer without a bias.
  if (needed.empty() && larger_magnitude(0, found) == 0) return;
  if (found.empty() && original.dialect == "gptq" && larger_magnitude(0, needed) == 0) return;
  if (found.empty()) fail("{}.bias: this tensor of the original is missing", matrix.name);
  fail("{}.bias: found {} values, but the original has {}", matrix.name, found.size(),
       needed.size());
}

void compare_others(const Inventory& model, const Inventory& original, Faults faults) {
  const ExpectedParts expected(model);
  for (const Tensor* twin : original.others) {
    if (!is_parameter(original, *twin) || !expected.contains(twin->name)) continue;
    faults.attempt([&] { compare_other(model.catalog->tensors().find(twin->name), *twin); });
  }
  for (const Tensor* tensor : model.others) {
    // Producers add scales of their own, under other names than these.
    if (!tensor->name.ends_with(".weight") && !tensor->name.ends_with(".bias")) continue;
    if (!is_parameter(model, *tensor) || original.catalog->tensors().find(tensor->name) != nullptr)
      continue;
    faults.attempt([&] { fail("{}: the original has no such tensor", tensor->name); });
  }
}

}  // namespace sprat::tools
