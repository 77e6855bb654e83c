#include "core/convert.h"

#include <functional>

#include "core/small_floats.h"
#include "core/text.h"

namespace sprat {
namespace {

/// Calls `visit(widen, narrow)` with the conversions of `dtype`.
template <class Visitor>
void with_conversions(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::F32: return visit(std::identity{}, [](float v) { return v; });
    case DType::F16:
      return visit([](uint16_t c) { return f16_to_float(c); },
                   [](float v) { return float_to_f16(v); });
    case DType::BF16:
      return visit([](uint16_t c) { return bf16_to_float(c); },
                   [](float v) { return float_to_bf16(v); });
    case DType::E4M3:
      return visit([](uint8_t c) { return e4m3_to_float(c); },
                   [](float v) { return float_to_e4m3(v); });
    case DType::E8M0:
      return visit([](uint8_t c) { return e8m0_to_float(c); },
                   [](float v) { return float_to_e8m0(v); });
    default: fail("cannot convert between {} and float32", to_string(dtype));
  }
}

}  // namespace

void to_floats(const void* source, DType dtype, int64_t count, float* out, int64_t stride) {
  with_conversions(dtype, [&](auto widen, auto narrow) {
    using Stored = decltype(narrow(0));
    constexpr int64_t kBytes = sizeof(Stored);
    const auto* bytes = static_cast<const std::byte*>(source);
    const auto convert = [&](auto step) {
      for (int64_t i = 0; i < count; ++i) out[i] = widen(load_unaligned<Stored>(bytes + i * step));
    };
    // Only a constant step vectorizes.
    if (stride == 1) return convert(std::integral_constant<int64_t, kBytes>{});
    convert(stride * kBytes);
  });
}

void from_floats(const float* values, int64_t count, DType dtype, void* out) {
  with_conversions(dtype, [&](auto /*widen*/, auto narrow) {
    auto* stored = static_cast<decltype(narrow(0))*>(out);
    for (int64_t i = 0; i < count; ++i) stored[i] = narrow(values[i]);
  });
}

}  // namespace sprat
