// SGLang's w8a8_int8: `weight` I8 [N, K] and `weight_scale` [N, 1], with INT8 inputs per token.
// The method can be chosen at launch, so the config may not mention it.

#include <algorithm>

#include "checkpoint/dialect.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace {

class W8a8Int8Reader final : public Reader {
 public:
  explicit W8a8Int8Reader(const Declaration& config) : declared_(config["quant_method"]) {}

  std::optional<Draft> read(Module& module) const override {
    for (const std::string_view suffix :
         {"deq_scale", "quant_bias", "input_offset", "weight_offset"}) {
      if (module.has(suffix)) {
        fail("{}: this is from an Ascend export, which sprat cannot run", module.peek(suffix).name);
      }
    }
    Draft draft = take_codes(module, "weight", DType::I8, Code::Int8);
    take_row_scales(module, draft, "weight_scale");
    // Inputs are never made narrower than a checkpoint says.
    if (declared_) draft.scheme.input = per_token(InputFormat::Type::Int8);
    return draft;
  }

 private:
  bool declared_;
};

bool has_scaled_int8_weight(const TensorTable& tensors) {
  return std::ranges::any_of(tensors.all(), [&](const Tensor& tensor) {
    return tensor.dtype == DType::I8 && leaf_of(tensor.name) == "weight" &&
           tensors.find(parent_of(tensor.name), "weight_scale") != nullptr;
  });
}

}  // namespace

Dialect w8a8_int8_dialect() {
  return {.name = "w8a8_int8",
          .declared_by = [](std::string_view method,
                            const Json& /*settings*/) { return method == "w8a8_int8"; },
          .open = make_reader<W8a8Int8Reader>,
          .companions = {"weight_scale"},
          .evident_in = has_scaled_int8_weight};
}

}  // namespace sprat::checkpoint
