// FP8, as DeepSeek, transformers, AutoFP8 and FBGEMM write it: `weight` E4M3 [N, K], times a scale
// for the tensor, each row or each block. `weight_scale_inv` multiplies too, despite its name.
// With `expert_dtype: fp4`, experts are I8 [N, K / 2] of E2M1, with an E8M0 scale for 32 columns.

#include "checkpoint/dialects/fp8.h"

#include <cmath>
#include <limits>

#include "core/arithmetic.h"

namespace sprat::checkpoint {
namespace {

constexpr Block kMicroscalingBlock{1, 32};

}  // namespace

Fp8Reader::Fp8Reader(const Declaration& config, std::optional<Block> usual_block)
    : block_(usual_block), activation_scheme_(config["activation_scheme"].keyword()) {
  const std::string method = config["quant_method"].keyword();
  const std::string format = config["fmt"].keyword("e4m3");
  if (format != "e4m3" && format != "float8_e4m3fn") config["fmt"].reject("e4m3");
  if (!activation_scheme_.empty() && activation_scheme_ != "static" &&
      activation_scheme_ != "dynamic") {
    config["activation_scheme"].reject("static or dynamic");
  }
  if (method == "mxfp8") block_ = kMicroscalingBlock;
  if (const Json size = config["weight_block_size"]; !size.is_empty()) block_ = parse_block(size);
  block_is_declared_ = method == "mxfp8" || !config["weight_block_size"].is_empty();
  power_of_two_ = method == "mxfp8" || config["scale_fmt"].keyword() == "ue8m0";
  fp4_experts_ = config.model["expert_dtype"].or_else(config["expert_dtype"]).keyword() == "fp4";
  if (method == "fbgemm_fp8") {
    const double cap = config["activation_scale_ub"].number(1200);
    if (std::isnan(cap) || cap <= 0) config["activation_scale_ub"].reject("a number above 0");
    if (cap <= std::numeric_limits<float>::max()) max_magnitude_ = static_cast<float>(cap);
  }
}

/// A checkpoint of block scales may hold some modules with a scale for the tensor or each row.
bool Fp8Reader::has_block_scales(const Module& module, std::string_view suffix,
                                 const Draft& draft) const {
  const Tensor& scale = module.peek(suffix);
  if (!block_ || scale.shape.size() != 2) return false;
  if (block_is_declared_ && suffix != "weight_scale") return true;
  return scale.shape[0] == ceil_div(draft.rows, block_->rows) &&
         scale.shape[1] == ceil_div(draft.columns, block_->columns);
}

std::optional<Draft> Fp8Reader::read(Module& module) const {
  constexpr auto kInput = InputFormat::Type::E4M3;
  const bool fp4 = fp4_experts_ && module.has("weight", DType::I8);
  Draft draft = fp4 ? take_codes(module, "weight", DType::I8, Code::E2M1)
                    : take_codes(module, "weight", DType::E4M3, Code::E4M3);
  const std::string_view scale =
      module.spelling({block_ ? "weight_scale_inv" : "weight_scale", "weight_scale",
                       "weight_scale_inv", "scale", "scale_inv"});
  const bool blocks = has_block_scales(module, scale, draft);
  if (fp4) {
    take_block_scales(module, draft, scale, kMicroscalingBlock);
  } else if (blocks) {
    take_block_scales(module, draft, scale, *block_);
  } else {
    take_row_scales(module, draft, scale);
  }

  const std::string_view input_scale = module.spelling({"input_scale", "activation_scale"});
  if (activation_scheme_.empty() ? module.has(input_scale) : activation_scheme_ == "static") {
    take_static_input(module, draft, input_scale, kInput);
  } else {
    // Never one scale for the whole input, since rows must not affect each other.
    draft.scheme.input =
        blocks ? per_group(kInput, block_->columns, power_of_two_) : per_token(kInput);
    draft.scheme.input.max_magnitude = max_magnitude_;
  }
  return draft;
}

Dialect fp8_dialect() {
  return {.name = "fp8",
          .declared_by =
              [](std::string_view method, const Json& /*settings*/) {
                return method == "fp8" || method == "mxfp8" || method == "fbgemm_fp8";
              },
          .open = make_reader<Fp8Reader>,
          .companions = {"weight_scale", "weight_scale_inv", "input_scale"}};
}

}  // namespace sprat::checkpoint
