// W4AFP8, as SGLang and TensorRT-LLM serve it. Routed experts are `weight` I8 [N, K / 2], nibble
// pairs in two's complement, with `weight_scale_inv` [N, G] and static FP8 inputs. Other quantized
// modules are FP8, in blocks of 128 by 128 or with one scale.

#include "checkpoint/dialect.h"
#include "checkpoint/dialects/fp8.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace {

/// Input scales go by the names w1, w3 and w2, whatever the weights are called.
void adopt_input_scale(Module& module) {
  constexpr std::pair<std::string_view, std::string_view> kAliases[] = {
      {"gate_proj", "w1"}, {"up_proj", "w3"}, {"down_proj", "w2"}};
  for (const auto& [name, alias] : kAliases) {
    if (leaf_of(module.name()) != name) continue;
    module.adopt(text("{}.{}.input_scale", parent_of(module.name()), alias), "input_scale");
  }
}

class W4afp8Reader final : public Reader {
 public:
  explicit W4afp8Reader(const Declaration& config)
      : group_size_(config["group_size"] ? parse_size(config["group_size"]) : 128),
        fp8_(config, Block{128, 128}) {}

  std::optional<Draft> read(Module& module) const override {
    if (!module.has("weight", DType::I8)) return fp8_.read(module);
    Draft draft = take_codes(module, "weight", DType::I8, Code::Int4);
    take_block_scales(module, draft, module.spelling({"weight_scale_inv", "weight_scale"}),
                      {1, group_size_}, kFloats);
    adopt_input_scale(module);
    if (module.has("input_scale")) {
      take_static_input(module, draft, "input_scale", InputFormat::Type::E4M3);
    } else {
      // Assuming a scale of 1 would clip every input above 448.
      draft.scheme.input = per_token(InputFormat::Type::E4M3);
    }
    return draft;
  }

 private:
  int64_t group_size_;
  Fp8Reader fp8_;
};

}  // namespace

Dialect w4afp8_dialect() {
  return {.name = "w4afp8",
          .declared_by =
              [](std::string_view method, const Json& settings) {
                // TensorRT-LLM's converter leaves only a bare MIXED_PRECISION.
                const bool bare = (method.empty() || method == "modelopt") &&
                                  settings["quant_algo"].keyword() == "mixed_precision" &&
                                  settings["quantized_layers"].is_empty();
                return bare || method == "w4afp8" || method == "w4afp8_attnfp8";
              },
          .open = make_reader<W4afp8Reader>,
          .companions = {"weight_scale_inv", "input_scale"}};
}

}  // namespace sprat::checkpoint
