// NVIDIA's Model Optimizer. `quant_algo` names the algorithm, or says MIXED_PRECISION and leaves
// that to `quantized_layers`. Every module has `weight` and `weight_scale`; static inputs add
// `input_scale`, and `pre_quant_scale` multiplies the input wherever it is stored.

#include <algorithm>
#include <unordered_map>

#include "checkpoint/code_sources.h"
#include "checkpoint/dialect.h"
#include "checkpoint/dialects/fp8.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace {

using Type = InputFormat::Type;

enum class Weights : uint8_t { Fp8, Fp8Block, Mxfp8, Nvfp4, Int4, Int8 };
enum class Inputs : uint8_t { Float, StaticFp8, TokenFp8, Mxfp8, Nvfp4, StaticInt8 };

struct Algorithm {
  std::string_view name;
  Weights weights;
  Inputs inputs;
};

constexpr Algorithm kAlgorithms[] = {{"fp8", Weights::Fp8, Inputs::StaticFp8},
                                     {"fp8_per_channel_per_token", Weights::Fp8, Inputs::TokenFp8},
                                     {"fp8_pb_wo", Weights::Fp8Block, Inputs::Float},
                                     {"mxfp8", Weights::Mxfp8, Inputs::Mxfp8},
                                     {"nvfp4", Weights::Nvfp4, Inputs::Nvfp4},
                                     {"nvfp4_awq", Weights::Nvfp4, Inputs::Nvfp4},
                                     {"w4a16_nvfp4", Weights::Nvfp4, Inputs::Float},
                                     {"w4a16_awq", Weights::Int4, Inputs::Float},
                                     {"w4a8_awq", Weights::Int4, Inputs::StaticFp8},
                                     {"w8a8_sq_per_channel", Weights::Int8, Inputs::StaticInt8},
                                     {"w8a16", Weights::Int8, Inputs::Float}};

struct Recipe {
  Recipe(const Json& name, const Json& size) : group_size(size ? parse_group_size(size) : 0) {
    algorithm = std::ranges::find(kAlgorithms, name.keyword(), &Algorithm::name);
    if (algorithm != std::end(kAlgorithms)) return;
    std::string known;
    for (const Algorithm& entry : kAlgorithms) known += text(", {}", entry.name);
    name.reject(text("an algorithm that sprat runs: {}", known.substr(2)));
  }

  const Algorithm* algorithm;
  int64_t group_size;  ///< 0 if the config does not say.
};

/// U8 [N / 2, K]: rows 2r and 2r + 1 are the low and high nibbles, in two's complement.
Draft take_int4(Module& module, int64_t group_size) {
  const Tensor packed = module.take("weight", DType::U8, {kAny, kAny});
  if (module.is_transposed()) reject(packed, "INT4 experts stored as [outputs / 2, inputs]");
  const int64_t columns = packed.shape[1];
  Draft draft(Code::Int4, 2 * packed.shape[0], columns);
  draft.codes = formula_codes(packed, [=](const std::byte* data, int64_t row, int64_t column) {
    return ((static_cast<uint8_t>(data[row / 2 * columns + column]) >> (row % 2 * 4)) & 15) ^ 8;
  });
  if (group_size == 0) {  // The copy of the settings in config.json leaves it out.
    const Tensor scales = module.take("weight_scale", kFloats, {draft.rows, kAny});
    if (columns % scales.shape[1] != 0)
      reject(scales, "whole groups, or a group_size in the config");
    group_size = columns / scales.shape[1];
  }
  take_block_scales(module, draft, "weight_scale", {1, group_size}, kFloats);
  // The producer's kernel divides the scales by this and multiplies the result by it again.
  if (module.has("weight_scale_2")) module.take_vector("weight_scale_2", kFloats, 1);
  return draft;
}

/// [N / 128, 1, K / 128, 1], or a scalar for a single block.
void take_fp8_block_scales(Module& module, Draft& draft) {
  constexpr int64_t kSide = 128;
  draft.scheme.block_rows = draft.scheme.group_size = kSide;
  const int64_t blocks = ceil_div(draft.rows, kSide);
  const int64_t groups = draft.groups();
  if (module.peek("weight_scale").shape.size() == 2 || module.is_transposed()) {
    return take_block_scales(module, draft, "weight_scale", {kSide, kSide}, kFloats);
  }
  draft.scales = {blocks * groups == 1
                      ? module.take_vector("weight_scale", kFloats, 1)
                      : module.take("weight_scale", kFloats, {blocks, 1, groups, 1}),
                  0, groups, 1};
}

Draft take_weight(Module& module, const Recipe& recipe) {
  const Weights weights = recipe.algorithm->weights;
  if (weights == Weights::Int4) return take_int4(module, recipe.group_size);
  if (weights == Weights::Nvfp4) {
    Draft draft = take_codes(module, "weight", DType::U8, Code::E2M1);
    const Block block{1, recipe.group_size == 0 ? 16 : recipe.group_size};
    take_block_scales(module, draft, "weight_scale", block, kE4m3Scales);
    take_global_scale(module, draft, "weight_scale_2", Applied::Multiplying);
    return draft;
  }
  Draft draft = weights == Weights::Int8 ? take_codes(module, "weight", DType::I8, Code::Int8)
                                         : take_codes(module, "weight", DType::E4M3, Code::E4M3);
  if (weights == Weights::Mxfp8) {
    take_block_scales(module, draft, "weight_scale", {1, 32}, kE8m0Scales);
  } else if (weights == Weights::Fp8Block) {
    take_fp8_block_scales(module, draft);
  } else {
    take_row_scales(module, draft, "weight_scale");
  }
  return draft;
}

void take_inputs(Module& module, Draft& draft, Inputs inputs) {
  constexpr std::string_view kScale = "input_scale";
  switch (inputs) {
    case Inputs::StaticFp8: return take_static_input(module, draft, kScale, Type::E4M3);
    case Inputs::StaticInt8: return take_static_input(module, draft, kScale, Type::Int8);
    case Inputs::Nvfp4:
      return take_nvfp4_input(module, draft, kScale, draft.scheme.group_size, Applied::Multiplying);
    case Inputs::TokenFp8: draft.scheme.input = per_token(Type::E4M3); break;
    case Inputs::Mxfp8: draft.scheme.input = per_group(Type::E4M3, 32, true); break;
    case Inputs::Float: break;
  }
  // Calibration can leave a scale behind that these algorithms have no use for.
  if (module.has(kScale)) module.take_vector(kScale, kFloats, 1);
}

void take_pre_quant_scale(Module& module, Draft& draft) {
  if (!module.has("pre_quant_scale")) return;
  draft.scales_inputs = true;
  draft.deferred.emplace_back(
      [factors = module.take_vector("pre_quant_scale", kFloats, draft.columns)](
          StoredWeight& weight) { weight.input_scales = finite_values(factors); });
}

class ModelOptReader final : public Reader {
 public:
  explicit ModelOptReader(const Declaration& config) {
    refuse_if_set(config["has_zero_point"], "this producer's zero points");
    const Json algorithm = config["quant_algo"];
    if (algorithm && algorithm.keyword() != "mixed_precision") {
      usual_.emplace(algorithm, config["group_size"]);
    }
    for (const Json& layer : config["quantized_layers"].members()) {
      layers_.emplace(layer.key(), Recipe(layer["quant_algo"], layer["group_size"]));
    }
    if (config["quant_method"].keyword() == "fp8") unlisted_.emplace(config);
    const Json cache = config["kv_cache_scheme"];
    fp8_cache_ = config["kv_cache_quant_algo"].keyword("fp8") == "fp8" &&
                 (!cache.is_object() ||
                  (cache["num_bits"].integer(8) == 8 && cache["type"].keyword("float") == "float"));
  }

  std::optional<Draft> read(Module& module) const override {
    std::optional<Draft> draft;
    if (module.has("pre_quant_scale") && is_wide_float(module.peek("weight").dtype)) {
      draft = take_plain(module);
    } else if (const Recipe* recipe = recipe_of(module.name())) {
      draft = take_weight(module, *recipe);
      take_inputs(module, *draft, recipe->algorithm->inputs);
    } else if (unlisted_) {
      return unlisted_->read(module);
    } else {
      fail(
          "{}: found quantized tensors, but neither quant_algo nor quantized_layers covers this "
          "module",
          module.name());
    }
    take_pre_quant_scale(module, *draft);
    return draft;
  }

  bool has_fp8_cache() const override { return fp8_cache_; }

 private:
  /// An entry may name a parent, such as all of a layer's experts.
  const Recipe* recipe_of(std::string_view name) const {
    for (; !name.empty(); name = parent_of(name)) {
      if (const auto found = layers_.find(std::string(name)); found != layers_.end()) {
        return &found->second;
      }
    }
    return usual_ ? &*usual_ : nullptr;
  }

  std::optional<Recipe> usual_;
  std::unordered_map<std::string, Recipe> layers_;
  std::optional<Fp8Reader> unlisted_;
  bool fp8_cache_ = true;
};

}  // namespace

Dialect modelopt_dialect() {
  return {
      .name = "modelopt",
      .declared_by =
          [](std::string_view method, const Json& settings) {
            if (method == "fp8") return !settings["quantized_layers"].is_empty();
            return method.starts_with("modelopt") ||
                   (method.empty() && (settings["quant_algo"] || settings["kv_cache_quant_algo"]));
          },
      .open = make_reader<ModelOptReader>,
      .side_files = {"hf_quant_config.json"},
      .companions = {"weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale"}};
}

}  // namespace sprat::checkpoint
