#include "tools/names.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "checkpoint/tensor_table.h"
#include "core/text.h"

namespace sprat::tools {
namespace {

using checkpoint::leaf_of;
using Words = std::initializer_list<std::string_view>;

constexpr int64_t kNarrowOutputs = 128;

bool is_among(std::string_view word, Words words) {
  return std::ranges::find(words, word) != words.end();
}

bool mentions(std::string_view name, Words words) {
  return std::ranges::any_of(
      words, [&](std::string_view word) { return name.find(word) != std::string_view::npos; });
}

}  // namespace

std::optional<Role> delicate_role(std::string_view name, int64_t outputs, int64_t inputs,
                                  int64_t hidden) {
  const std::string_view leaf = leaf_of(name);
  if (mentions(name, {"router"}) || leaf == "gate" || leaf.ends_with("_gate")) return Role::Router;
  const bool is_narrow = outputs < std::min(kNarrowOutputs, inputs) && outputs != hidden;
  if (is_narrow && !is_among(leaf, {"q_proj", "k_proj", "v_proj", "query", "key", "value"})) {
    return Role::Narrow;
  }
  return std::nullopt;
}

Role role_of(std::string_view name, int64_t outputs, int64_t inputs, int64_t hidden) {
  const std::vector<std::string_view> parts = parts_of(name);
  std::string_view word;  // The last part that is no number.
  for (const std::string_view part : parts) word = is_number(part) ? word : part;
  const bool in_block = std::ranges::any_of(parts, is_number);
  if (is_among(word, {"lm_head", "embed_out", "head"}) || (word == "output" && !in_block)) {
    return Role::Head;
  }
  if (is_among(word, {"wte", "wpe", "shared"}) ||
      (mentions(word, {"emb", "norm", "conv", "bias"}) && !mentions(word, {"proj"}))) {
    return Role::Table;
  }
  if (const auto delicate = delicate_role(name, outputs, inputs, hidden)) return *delicate;
  if (is_in_encoder(name)) return Role::Encoder;
  return in_block ? Role::Linear : Role::Outside;
}

bool is_in_encoder(std::string_view name) {
  return mentions(name, {"vision", "visual", "audio", "projector"});
}

bool is_embedding(std::string_view name) {
  const std::string_view leaf = leaf_of(name);
  return is_among(leaf, {"wte", "wpe", "shared"}) ||
         (mentions(leaf, {"emb"}) && !mentions(leaf, {"type", "norm", "bias"}));
}

std::string_view describe(Role role) {
  constexpr std::string_view kDescriptions[] = {
      "linear layer",      "embedding or table",     "router or gate",    "output head",
      "narrow projection", "image or sound encoder", "outside the blocks"};
  return kDescriptions[static_cast<int>(role)];
}

bool is_conv1d(const checkpoint::Json& config, std::string_view name) {
  return is_among(leaf_of(name), {"c_attn", "q_attn", "c_proj", "c_fc"}) &&
         is_among(config["model_type"].keyword(),
                  {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer"});
}

bool is_row_parallel(std::string_view name) {
  return is_among(leaf_of(name), {"o_proj", "out_proj", "down_proj", "dense", "dense_4h_to_h",
                                  "c_proj", "fc2", "w2", "wo"});
}

std::string first_of_fused(std::string_view name) {
  constexpr std::pair<std::string_view, std::string_view> kFused[] = {
      {"k_proj", "q_proj"},
      {"v_proj", "q_proj"},
      {"up_proj", "gate_proj"},
      {"w3", "w1"},
      {"kv_a_proj_with_mqa", "q_a_proj"},
      {"in_proj_z", "in_proj_qkv"}};
  for (const auto& [leaf, first] : kFused) {
    if (leaf_of(name) == leaf) return text("{}.{}", checkpoint::parent_of(name), first);
  }
  return std::string(name);
}

std::vector<std::string_view> parts_of(std::string_view name) {
  std::vector<std::string_view> parts;
  for (size_t begin = 0, end = 0; begin <= name.size(); begin = end + 1) {
    end = std::min(name.find('.', begin), name.size());
    parts.push_back(name.substr(begin, end - begin));
  }
  return parts;
}

bool is_number(std::string_view part) {
  return !part.empty() && part.find_first_not_of("0123456789") == std::string_view::npos;
}

std::string without_numbers(std::string_view name) {
  std::string pattern;
  for (const std::string_view part : parts_of(name)) {
    pattern.append(is_number(part) ? "*" : part).push_back('.');
  }
  pattern.pop_back();
  return pattern;
}

}  // namespace sprat::tools
