#include <charconv>
#include <optional>

#include "core/text.h"
#include "sprat/quantize.h"

namespace sprat {
namespace {

constexpr int kGroupMultiple = 16;

/// "int<bits>-g<group size>".
std::optional<Scheme> parse_integer_scheme(std::string_view name) {
  for (const Code code : {Code::Int2, Code::Int3, Code::Int4, Code::Int8}) {
    const std::string prefix = text("{}-g", to_string(code));
    if (!name.starts_with(prefix)) continue;
    Scheme scheme{.code = code};
    std::from_chars(name.data() + prefix.size(), name.data() + name.size(), scheme.group_size);
    if (scheme.group_size > 0 && scheme.group_size % kGroupMultiple == 0 &&
        to_string(scheme) == name) {
      return scheme;
    }
  }
  return std::nullopt;
}

}  // namespace

Scheme parse_scheme(std::string_view name) {
  constexpr InputFormat kInt8PerToken{.type = InputFormat::Type::Int8};
  constexpr InputFormat kFp8PerToken{.type = InputFormat::Type::E4M3};
  constexpr InputFormat kFp8PerGroup{.type = InputFormat::Type::E4M3,
                                     .scaling = InputFormat::Scaling::PerGroup,
                                     .group_size = 128};
  if (name == "w8a8") return {.code = Code::Int8, .input = kInt8PerToken};
  if (name == "fp8") return {.code = Code::E4M3, .input = kFp8PerToken};
  if (name == "fp8-weight-only") return {.code = Code::E4M3};
  if (name == "fp8-g128") return {.code = Code::E4M3, .group_size = 128, .input = kFp8PerGroup};
  if (name == "fp8-block") {
    return {.code = Code::E4M3, .group_size = 128, .block_rows = 128, .input = kFp8PerGroup};
  }
  if (name == "w4afp8") return {.code = Code::Int4, .group_size = 128, .input = kFp8PerToken};
  // FP4 is weight-only: NVFP4 inputs need a global scale that only calibration can give.
  if (name == "nvfp4") return {.code = Code::E2M1, .group_size = 16, .scale_type = DType::E4M3};
  if (name == "mxfp4") return {.code = Code::E2M1, .group_size = 32, .scale_type = DType::E8M0};
  if (const std::optional<Scheme> scheme = parse_integer_scheme(name)) return *scheme;
  fail(
      "unknown scheme '{}'; use int4-g128 (2, 3, 4 or 8 bits, and any group that is a multiple of "
      "{}), w8a8, fp8, fp8-weight-only, fp8-g128, fp8-block, w4afp8, nvfp4 or mxfp4",
      name, kGroupMultiple);
}

}  // namespace sprat
