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

/// "re:a\.\d+\.b$" for "a.12.b".
std::string pattern_for(std::string_view name) {
  std::string pattern = "re:";
  for (const std::string_view part : parts_of(name)) {
    if (pattern.size() > 3) pattern += "\\.";
    if (is_number(part)) {
      pattern += "\\d+";
      continue;
    }
    for (const unsigned char character : part) {
      if (std::ispunct(character) != 0 && character != '_') pattern += '\\';
      pattern += static_cast<char>(character);
    }
  }
  return pattern + '$';
}

/// Which modules take which scheme, as JSON strings.
class Targets {
 public:
  Targets(const Inventory& model, const SchemePlan& plan) : plan_(plan) {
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
    const bool as_one = matrices.size() > kMostListedAlike &&
                        std::ranges::all_of(matrices, [&](const Matrix* matrix) {
                          return plan_[*matrix].scheme == plan_[first].scheme;
                        });
    if (as_one) return add(plan_[first], pattern_for(first.name));
    for (const Matrix* matrix : matrices) add(plan_[*matrix], matrix->name);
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
