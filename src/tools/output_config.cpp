#include "tools/output_config.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "checkpoint/json_text.h"
#include "core/text.h"

namespace sprat::tools {
namespace {

using checkpoint::json_list;
using checkpoint::json_object;
using checkpoint::json_string;
using checkpoint::JsonMembers;

/// Engines rename modules that are listed by name, and not those in patterns. But they try every
/// entry on every module, so more than this many that differ only in numbers become one pattern.
constexpr size_t kMostListedAlike = 256;

/// The `weights` or `input_activations` of a config group.
JsonMembers arguments(int bits, bool is_float, std::string_view strategy, int64_t group_size,
                      bool dynamic) {
  return {{"num_bits", std::to_string(bits)},
          {"type", json_string(is_float ? "float" : "int")},
          {"symmetric", "true"},
          {"strategy", json_string(strategy)},
          {"group_size", group_size == 0 ? "null" : std::to_string(group_size)},
          {"dynamic", dynamic ? "true" : "false"}};
}

std::string weight_arguments(const Scheme& scheme) {
  const bool blocks = scheme.block_rows > 1;
  const bool nvfp4 = scheme.scale_type == DType::E4M3;
  std::string_view strategy = scheme.group_size == 0 ? "channel" : "group";
  if (blocks || nvfp4) strategy = blocks ? "block" : "tensor_group";
  JsonMembers members = arguments(bits_of(scheme.code), !is_integer(scheme.code), strategy,
                                  blocks ? 0 : scheme.group_size, false);
  if (blocks) {
    members.emplace_back("block_structure", text("[{}, {}]", scheme.block_rows, scheme.group_size));
  }
  if (scheme.code == Code::E2M1) {
    members.emplace_back("scale_dtype", json_string(nvfp4 ? "torch.float8_e4m3fn" : "torch.uint8"));
  }
  return json_object(members);
}

std::string input_arguments(const InputFormat& input) {
  if (!input.is_quantized()) return "null";
  return json_object(arguments(8, input.type != InputFormat::Type::Int8,
                               input.group_size == 0 ? "token" : "group", input.group_size, true));
}

/// Engines add, drop and reorder these at the start of the names of a model with an encoder.
constexpr std::string_view kWrappers = R"((?:model\.|language_model\.)*)";

std::string escaped(std::string_view part) {
  std::string pattern;
  for (const unsigned char character : part) {
    if (std::ispunct(character) != 0 && character != '_') pattern += '\\';
    pattern += static_cast<char>(character);
  }
  // transformers gives the routed experts the scheme of any pattern that spells their name.
  if (part.ends_with("_experts")) pattern.replace(pattern.size() - 1, 1, "[s]");
  return pattern;
}

/// "re:a\.\d+\.b$" for "a.12.b". With `blocks`, those stand for the first number, and others stay.
std::string pattern_for(std::string_view name, bool rewrapped, std::string_view blocks = {}) {
  const std::vector<std::string_view> parts = parts_of(name);
  const auto block = std::ranges::find_if(parts, is_number);
  std::string pattern;
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    const bool may_go = rewrapped && part + 1 != parts.end();
    if (may_go && pattern.empty() && (*part == "model" || *part == "language_model")) continue;
    if (may_go && *part == "vision_model" && !pattern.empty()) {
      pattern += R"((?:vision_model\.)?)";
    } else if (blocks.empty() && is_number(*part)) {
      pattern += R"(\d+\.)";
    } else {
      pattern += (part == block ? text("(?:{})", blocks) : escaped(*part)) + "\\.";
    }
  }
  pattern.resize(pattern.size() - 2);
  return text("re:{}{}$", rewrapped ? kWrappers : "", pattern);
}

/// Which modules take which scheme, as JSON strings.
class Targets {
 public:
  Targets(const Inventory& model, const SchemePlan& plan)
      : plan_(plan), rewrapped_(std::ranges::any_of(model.linears, is_in_encoder, &Matrix::name)) {
    if (!is_plain(plan.usual().code)) groups.push_back({plan.usual(), {json_string("Linear")}});
    std::map<std::string, std::vector<const Matrix*>> alike;
    model.for_each_matrix(
        [&](const Matrix& matrix) { alike[without_numbers(matrix.name)].push_back(&matrix); });
    for (const auto& [pattern, matrices] : alike) add(matrices);
    // A tied head is a Linear that is not stored.
    if (!alike.contains("lm_head") &&
        std::ranges::none_of(model.linears, [&](const Matrix& matrix) {
          return matrix.role == Role::Head && plan[matrix].quantizes();
        })) {
      ignored.push_back(json_string("lm_head"));
    }
  }

  std::vector<std::pair<Scheme, std::vector<std::string>>> groups;
  std::vector<std::string> ignored;

 private:
  void add(const std::vector<const Matrix*>& matrices) {
    const Matrix& first = *matrices.front();
    const bool agree = std::ranges::all_of(matrices, [&](const Matrix* matrix) {
      return plan_[*matrix].scheme == plan_[first].scheme;
    });
    const bool as_one = agree && matrices.size() > kMostListedAlike;
    if (!as_one) {
      for (const Matrix* matrix : matrices) add(plan_[*matrix], matrix->name);
    }
    // transformers finds the experts' scheme only by a pattern.
    const bool routed = first.name.find(".experts.") != std::string::npos;
    if (agree && (as_one || rewrapped_ || (routed && plan_[first].quantizes()))) {
      add(plan_[first], pattern_for(first.name, rewrapped_));
    } else if (rewrapped_ && !routed) {
      add_by_block(matrices);
    }
  }

  /// One pattern for the matrices that differ only in their block, and share a scheme.
  void add_by_block(const std::vector<const Matrix*>& matrices) {
    std::map<std::string, std::pair<const Matrix*, std::string>> sets;
    for (const Matrix* matrix : matrices) {
      const std::vector<std::string_view> parts = parts_of(matrix->name);
      const auto block = std::ranges::find_if(parts, is_number);
      if (block == parts.end()) continue;
      const std::string scheme = to_string(plan_[*matrix].scheme.value_or(matrix->outline.scheme));
      auto& [sample, blocks] = sets[scheme + pattern_for(matrix->name, true, "0")];
      sample = matrix;
      blocks.append(blocks.empty() ? "" : "|").append(*block);
    }
    for (const auto& [key, set] : sets) {
      add(plan_[*set.first], pattern_for(set.first->name, true, set.second));
    }
  }

  void add(const Choice& choice, std::string_view target) {
    if (!choice.quantizes()) return ignored.push_back(json_string(target));
    if (choice.scheme == plan_.usual()) return;
    auto group = std::ranges::find_if(
        groups, [&](const auto& entry) { return entry.first == *choice.scheme; });
    if (group == groups.end()) group = groups.insert(group, {*choice.scheme, {}});
    group->second.push_back(json_string(target));
  }

  const SchemePlan& plan_;
  bool rewrapped_;  ///< Whether engines have other names for the modules than the files do.
};

std::string settings_for(const Targets& targets) {
  JsonMembers groups;
  std::string_view format = format_of(targets.groups.front().first);
  for (const auto& [scheme, names] : targets.groups) {
    if (format_of(scheme) != format) format = "mixed-precision";
    groups.emplace_back(text("group_{}", groups.size()),
                        json_object({{"targets", json_list(names)},
                                     {"format", json_string(format_of(scheme))},
                                     {"weights", weight_arguments(scheme)},
                                     {"input_activations", input_arguments(scheme.input)},
                                     {"output_activations", "null"}}));
  }
  return json_object({{"quant_method", json_string("compressed-tensors")},
                      {"quantization_status", json_string("compressed")},
                      {"format", json_string(format)},
                      {"config_groups", json_object(groups)},
                      {"ignore", json_list(targets.ignored)},
                      {"kv_cache_scheme", "null"}});
}

/// Without what it says of the stored weights' format.
JsonMembers kept_members(const Json& config, bool becomes_bf16) {
  JsonMembers members;
  for (const Json& member : config.members()) {
    const std::string_view key = member.key();
    if (key == "quantization_config" || key == "compression_config" || key == "expert_dtype") {
      continue;
    }
    std::string value = key == "text_config" && member.is_object()
                            ? json_object(kept_members(member, becomes_bf16))
                            : member.dump();
    if (becomes_bf16 && (key == "dtype" || key == "torch_dtype")) value = json_string("bfloat16");
    members.emplace_back(key, std::move(value));
  }
  return members;
}

}  // namespace

std::string_view format_of(const Scheme& scheme) {
  if (scheme.code == Code::E4M3) return "float-quantized";
  if (scheme.code == Code::E2M1) {
    return scheme.scale_type == DType::E4M3 ? "nvfp4-pack-quantized" : "mxfp4-pack-quantized";
  }
  return scheme.input.type == InputFormat::Type::Int8 ? "int-quantized" : "pack-quantized";
}

std::string output_config(const Inventory& model, const SchemePlan& plan) {
  JsonMembers members = kept_members(Json::parse(model.config_files.config, "config.json"),
                                     is_plain(plan.usual().code));
  if (const Targets targets(model, plan); !targets.groups.empty()) {
    members.emplace_back("quantization_config", settings_for(targets));
  }
  return json_object(members) + '\n';
}

}  // namespace sprat::tools
