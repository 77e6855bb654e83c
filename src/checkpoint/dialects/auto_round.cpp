// AutoRound writes GPTQ's or AWQ's tensors, as `packing_format` says, and lets `extra_config` give
// a module its own width and group size.

#include <unordered_map>

#include "checkpoint/dialect.h"
#include "checkpoint/dialects/awq.h"
#include "checkpoint/dialects/gptq.h"
#include "checkpoint/patterns.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace {

enum class Packing : uint8_t { GptqV1, GptqV2, Awq };

Packing parse_packing(const Json& format) {
  using enum Packing;
  constexpr std::pair<std::string_view, Packing> kNames[] = {{"auto_round:auto_gptq", GptqV1},
                                                             {"auto_round:gptq", GptqV1},
                                                             {"auto", GptqV1},
                                                             {"auto_round", GptqV2},
                                                             {"auto_round:gptqmodel", GptqV2},
                                                             {"auto_round:auto_awq", Awq},
                                                             {"auto_round:awq", Awq}};
  for (const auto& [name, packing] : kNames) {
    if (name == format.keyword("auto")) return packing;
  }
  format.reject("one of AutoRound's GPTQ or AWQ packings");
}

void check_weight_only(const Json& data_type, const Json& activation_bits) {
  const std::string type = data_type.keyword("int");
  if (type != "int" && type != "int_sym" && type != "int_asym") data_type.reject("int");
  if (activation_bits.integer(16) <= 8) activation_bits.reject("16-bit activations");
}

class AutoRoundReader final : public Reader {
 public:
  explicit AutoRoundReader(const Declaration& config)
      : packing_(parse_packing(config["packing_format"])) {
    check_weight_only(config["data_type"], config["act_bits"]);
    refuse_if_set(config["rotation_config"], "rotated weights");
    const bool mislabelled = packing_ == Packing::GptqV2 && config["model_free"].boolean(false);
    const auto layout_of = [&](const Json& own) {
      const auto setting = [&](std::string_view key) { return own[key].or_else(config[key]); };
      if (mislabelled && !setting("sym").boolean(true)) {
        setting("sym").reject("true: with model_free, the stored zero points are unreliable");
      }
      const Code code = parse_bits(setting("bits"));
      if (packing_ == Packing::Awq && code != Code::Int4) setting("bits").reject("4 bits for AWQ");
      return GptqLayout{
          code, parse_group_size(setting("group_size")),
          packing_ == Packing::GptqV2 ? GptqZeros::AsStored : GptqZeros::FieldMinusOne,
          setting("sym").boolean(true)};
    };
    usual_ = layout_of(config.sources.front());
    for (const Json& rule : config["extra_config"].members()) {
      if (rule["bits"].integer(0) >= 16) continue;  // A plain weight, which never comes here.
      check_weight_only(rule["data_type"], rule["act_bits"]);
      exact_[std::string(rule.key())] = overrides_.size();
      patterns_.add(rule.key(), rule);
      overrides_.push_back(layout_of(rule));
    }
  }

  std::optional<Draft> read(Module& module) const override {
    const auto exact = exact_.find(module.name());
    const auto rule = exact != exact_.end() ? exact->second : patterns_.first_match(module.name());
    const GptqLayout& layout = rule ? overrides_[*rule] : usual_;
    if (packing_ != Packing::Awq) return read_gptq(module, layout);
    Draft draft = read_awq_gemm(module, layout.group_size);
    draft.scheme.zero_points = !layout.symmetric;
    return draft;
  }

 private:
  Packing packing_;
  GptqLayout usual_;
  std::unordered_map<std::string, size_t> exact_;
  Patterns patterns_{Patterns::Anchor::None};
  std::vector<GptqLayout> overrides_;
};

}  // namespace

Dialect auto_round_dialect() {
  return {.name = "auto-round",
          .declared_by =
              [](std::string_view method, const Json& /*settings*/) {
                return method == "auto-round" || method == "auto_round" ||
                       method == "intel/auto-round";
              },
          .open = make_reader<AutoRoundReader>,
          .side_files = {"quantization_config.json"}};
}

}  // namespace sprat::checkpoint
