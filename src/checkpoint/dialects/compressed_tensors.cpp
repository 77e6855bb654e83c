// compressed-tensors, as llm-compressor writes it. Each of the `config_groups` gives the widths and
// scale sizes of the modules that it targets.

#include "checkpoint/dialects/compressed_tensors.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "checkpoint/dialect.h"
#include "checkpoint/patterns.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace compressed_tensors {
namespace {

Arguments parse_arguments(const Json& json) {
  Arguments parsed;
  const std::string type = json["type"].keyword("int");
  if (type != "int" && type != "float") json["type"].reject("int or float");
  parsed.is_float = type == "float";
  parsed.bits = json["num_bits"] ? bits_of(parse_bits(json["num_bits"])) : 8;
  parsed.symmetric = json["symmetric"].boolean(true);
  parsed.dynamic = json["dynamic"].is_string() || json["dynamic"].boolean(false);  // Or "local".
  if (parsed.is_float && parsed.bits < 4) json["num_bits"].reject("4 or 8 bits for floats");
  if (parsed.is_float && !parsed.symmetric) json["symmetric"].reject("true for floats");

  const Json size = json["group_size"];
  const char* implied = size.integer(-1) == -1 ? "channel" : "group";
  const std::string& strategy = parsed.strategy =
      json["strategy"].keyword(size ? implied : "tensor");
  if (strategy == "group" || strategy == "tensor_group") {
    parsed.block.columns = parse_group_size(size);
  } else if (strategy == "block") {
    parsed.block = parse_block(json["block_structure"]);
  } else if (strategy != "tensor" && strategy != "channel" && strategy != "token") {
    json["strategy"].reject("tensor, channel, token, group, tensor_group or block");
  }
  return parsed;
}

std::optional<Arguments> parse_inputs(const Json& json) {
  if (json.is_empty() || json["num_bits"].integer(8) >= 16) return std::nullopt;
  Arguments inputs = parse_arguments(json);
  const Json strategy = json["strategy"];
  if (!inputs.is_float && inputs.bits != 8) json["num_bits"].reject("8 bits for integer inputs");
  if (inputs.bits == 4 && inputs.block.columns == 0) strategy.reject("groups for 4-bit inputs");
  if (inputs.strategy == "block") strategy.reject("tensor, token or group for inputs");
  if (!inputs.dynamic && inputs.strategy != "tensor" && inputs.strategy != "tensor_group") {
    strategy.reject("tensor for static inputs");
  }
  return inputs;
}

Group parse_group(const Json& json) {
  const Json order = json["weights"]["actorder"];
  return {.weights = parse_arguments(json["weights"]),
          .inputs = parse_inputs(json["input_activations"]),
          // The other kinds, "weight" and "static", leave no trace on disk.
          .act_order = order.is_string()
                           ? order.keyword() == "group" || order.keyword() == "dynamic"
                           : order.boolean(false),
          .rounds_outputs = !json["output_activations"].is_empty()};
}

/// Returns whether the format leaves weights in floating point.
bool check_format(const Json& format) {
  constexpr std::string_view kKnown[] = {"",
                                         "dense",
                                         "mixed-precision",
                                         "pack-quantized",
                                         "int-quantized",
                                         "float-quantized",
                                         "naive-quantized",
                                         "nvfp4-pack-quantized",
                                         "mxfp4-pack-quantized",
                                         "mxfp8-quantized"};
  if (std::ranges::find(kKnown, format.keyword()) == std::end(kKnown)) {
    format.reject("a dense integer, FP8 or FP4 format; sprat cannot run sparse ones");
  }
  return format.keyword() == "dense";
}

class GroupReader final : public Reader {
 public:
  explicit GroupReader(const Declaration& config) {
    refuse_if_set(config["transform_config"], "rotations or other transforms");
    const Json sparsity = config["sparsity_config"]["format"];
    if (sparsity.keyword("dense") != "dense") sparsity.reject("dense; sprat cannot run sparsity");
    uncompressed_ = check_format(config["format"]) ||
                    config["quantization_status"].keyword("compressed") != "compressed";
    const Json cache = config["kv_cache_scheme"];
    fp8_cache_ = cache.is_empty() ||
                 (cache["type"].keyword() == "float" && cache["num_bits"].integer(8) == 8);
    std::map<std::string_view, std::pair<Json, size_t>> regexes;  // Tried in alphabetical order.
    for (const Json& group : config["config_groups"].members()) {
      uncompressed_ |= check_format(group["format"]);
      if (group["weights"].is_empty()) continue;
      for (const Json& target : group["targets"].items()) {
        if (target.string().starts_with("re:")) {
          regexes.insert_or_assign(target.string(), std::pair(target, groups_.size()));
        } else {
          named_[std::string(target.string())] = groups_.size();
        }
      }
      groups_.push_back(parse_group(group));
    }
    for (const auto& [target, entry] : regexes) {
      patterns_.add(target.substr(3), entry.first);
      pattern_groups_.push_back(entry.second);
    }
  }

  std::optional<Draft> read(Module& module) const override {
    // Scales beside a floating-point weight describe a rounding that was never applied.
    if (uncompressed_ && module.has("weight") && is_wide_float(module.peek("weight").dtype)) {
      return std::nullopt;
    }
    const Group& group = group_of(module.name());
    const std::string_view leaf = leaf_of(module.name());
    if (group.rounds_outputs && leaf != "k_proj" && leaf != "v_proj") {
      fail("{}: its config group sets output_activations, which sprat cannot run", module.name());
    }
    return read_module(module, group);
  }

  bool has_fp8_cache() const override { return fp8_cache_; }

 private:
  /// By name, then by pattern, then by class. `ignore` plays no part, as the tensors have decided.
  const Group& group_of(const std::string& name) const {
    if (const auto exact = named_.find(name); exact != named_.end()) return groups_[exact->second];
    if (const auto match = patterns_.first_match(name)) return groups_[pattern_groups_[*match]];
    // A checkpoint does not record classes, so the name has to tell an embedding.
    const bool embedding = leaf_of(name).find("embed") != std::string_view::npos;
    const auto by_class =
        named_.find(embedding && named_.contains("Embedding") ? "Embedding" : "Linear");
    if (by_class != named_.end()) return groups_[by_class->second];
    if (groups_.size() == 1) return groups_.front();
    fail("{}: found quantized tensors, but none of the config_groups targets this module", name);
  }

  bool uncompressed_ = false;
  bool fp8_cache_ = true;
  std::vector<Group> groups_;
  std::unordered_map<std::string, size_t> named_;
  Patterns patterns_{Patterns::Anchor::Start};
  std::vector<size_t> pattern_groups_;
};

}  // namespace
}  // namespace compressed_tensors

Dialect compressed_tensors_dialect() {
  return {.name = "compressed-tensors",
          .declared_by =
              [](std::string_view method, const Json& settings) {
                return method == "compressed-tensors" || method == "compressed_tensors" ||
                       method == "sparseml" || (method.empty() && settings["config_groups"]);
              },
          .open = make_reader<compressed_tensors::GroupReader>,
          .codes = {"weight_packed"},
          .companions = {"weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx",
                         "weight_global_scale", "input_scale", "input_global_scale"}};
}

}  // namespace sprat::checkpoint
