#pragma once

#include <cstdint>
#include <string_view>

namespace sprat {

/// The element type of a tensor.
enum class DType : uint8_t {
  F64,
  F32,
  F16,
  BF16,
  E4M3,
  E5M2,
  E8M0,
  I64,
  I32,
  I16,
  I8,
  U64,
  U32,
  U16,
  U8,
  Bool,
};

/// Bytes per element.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::F64:
    case DType::I64:
    case DType::U64: return 8;
    case DType::F32:
    case DType::I32:
    case DType::U32: return 4;
    case DType::F16:
    case DType::BF16:
    case DType::I16:
    case DType::U16: return 2;
    default: return 1;
  }
}

/// Whether layers take and return this type: fp32, fp16 or bf16.
constexpr bool is_activation_type(DType dtype) {
  return dtype == DType::F32 || dtype == DType::F16 || dtype == DType::BF16;
}

/// The name that torch gives the type, such as "bfloat16".
std::string_view to_string(DType dtype);

}  // namespace sprat
