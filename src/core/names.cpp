// The names of the public enums and small value types.

#include <initializer_list>
#include <utility>

#include "core/text.h"
#include "sprat/activation.h"
#include "sprat/activations.h"
#include "sprat/device.h"
#include "sprat/router.h"
#include "sprat/scheme.h"

namespace sprat {
namespace {

using Names = std::initializer_list<std::string_view>;

template <class Enum>
std::string_view name_of(Enum value, Names names) {
  return std::data(names)[static_cast<size_t>(value)];
}

/// The short name of a scheme that the field knows by one, or nothing.
std::string_view common_name(const Scheme& scheme) {
  using Type = InputFormat::Type;
  const Type input = scheme.input.type;
  const bool grouped = scheme.group_size != 0;
  if (scheme.zero_points || scheme.act_order) return {};
  switch (scheme.code) {
    case Code::Int8: return !grouped && input == Type::Int8 ? "w8a8" : "";
    case Code::Int4: return scheme.group_size == 128 && input == Type::E4M3 ? "w4afp8" : "";
    case Code::E2M1: return scheme.scale_type == DType::E8M0 ? "mxfp4" : "nvfp4";
    case Code::E4M3:
      if (!grouped) return input == Type::None ? "fp8-weight-only" : "fp8";
      if (scheme.block_rows > 1) return "fp8-block";
      return scheme.scale_type == DType::E8M0 && scheme.group_size == 32 ? "mxfp8" : "";
    default: return is_plain(scheme.code) ? to_string(scheme.code) : "";
  }
}

}  // namespace

std::string_view to_string(DType dtype) {
  return name_of(dtype, {"float64", "float32", "float16", "bfloat16", "float8_e4m3fn",
                         "float8_e5m2", "float8_e8m0fnu", "int64", "int32", "int16", "int8",
                         "uint64", "uint32", "uint16", "uint8", "bool"});
}

std::string_view to_string(Code code) {
  return name_of(code, {"int2", "int3", "int4", "int8", "e2m1", "e4m3", "bf16", "fp16", "fp32"});
}

Code integer_code(int64_t bits) {
  for (const Code code : {Code::Int2, Code::Int3, Code::Int4, Code::Int8}) {
    if (bits_of(code) == bits) return code;
  }
  fail("found {}-bit integer weights; sprat runs 2, 3, 4 and 8 bits", bits);
}

std::string_view to_string(Activations activations) {
  return name_of(activations, {"auto", "wide", "declared", "int8"});
}

Activations parse_activations(std::string_view name) {
  using enum Activations;
  for (const Activations mode : {Auto, Wide, Declared, Int8}) {
    if (to_string(mode) == name) return mode;
  }
  fail("unknown activations '{}'; use auto, wide, declared or int8", name);
}

std::string_view to_string(Activation::Kind kind) {
  return name_of(kind, {"silu", "gelu", "gelu_tanh", "gpt_oss", "relu2", "situ"});
}

Activation parse_activation(std::string_view name) {
  using enum Activation::Kind;
  constexpr std::pair<std::string_view, Activation::Kind> kSpellings[] = {
      {"swish", Silu},
      {"swiglu", Silu},
      {"gelu_python", Gelu},
      {"gelu_pytorch_tanh", GeluTanh},
      {"gelu_python_tanh", GeluTanh},
      {"gelu_new", GeluTanh},
      {"gelu_fast", GeluTanh},
      {"gelu_accurate", GeluTanh},
      {"relu_squared", Relu2},
      {"squared_relu", Relu2}};
  for (const auto& [spelling, kind] : kSpellings) {
    if (spelling == name) return {kind};
  }
  for (const Activation::Kind kind : {Silu, Gelu, GeluTanh, GptOss, Relu2, Situ}) {
    if (to_string(kind) == name) return {.kind = kind, .limit = kind == GptOss ? 7.0F : 0.0F};
  }
  fail("unknown activation '{:.100}'; use silu, gelu, gelu_tanh, gpt_oss, relu2 or situ", name);
}

Scoring parse_scoring(std::string_view name) {
  using enum Scoring;
  for (const Scoring scoring : {Softmax, Sigmoid, SqrtSoftplus}) {
    if (name_of(scoring, {"softmax", "sigmoid", "sqrtsoftplus"}) == name) return scoring;
  }
  fail("unknown scoring '{:.100}'; use softmax, sigmoid or sqrtsoftplus", name);
}

std::string to_string(Device device) {
  return device.is_cuda() ? text("cuda:{}", device.index) : "cpu";
}

std::string to_string(const InputFormat& format) {
  std::string name(name_of(format.type, {"none", "int8", "e4m3", "e2m1"}));
  if (!format.is_quantized()) return name;
  if (format.asymmetric) name += " asymmetric";
  name += name_of(format.scaling, {" static", " per token", " per group of "});
  if (format.scaling == InputFormat::Scaling::PerGroup) name += std::to_string(format.group_size);
  name += name_of(format.scale_type, {"", ", power-of-two scales", ", e4m3 scales"});
  return name;
}

std::string to_string(const Scheme& scheme) {
  if (const std::string_view name = common_name(scheme); !name.empty()) return std::string(name);
  std::string name(scheme.code == Code::E4M3 ? "fp8" : to_string(scheme.code));
  if (scheme.group_size != 0) {
    name += text("-g{}", scheme.group_size);
  } else {
    name += scheme.block_rows == 0 ? "-tensor" : "-channel";
  }
  if (scheme.zero_points) name += "-asym";
  if (scheme.act_order) name += "-actorder";
  if (is_integer(scheme.code)) name += name_of(scheme.input.type, {"", "-a8", "-afp8", "-afp4"});
  return name;
}

}  // namespace sprat
