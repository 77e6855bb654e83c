#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "sprat/dtype.h"

namespace sprat {

/// What one stored weight is. Integer codes are unsigned: a zero point gives them their sign.
enum class Code : uint8_t { Int2, Int3, Int4, Int8, E2M1, E4M3, BF16, F16, F32 };

constexpr int bits_of(Code code) {
  switch (code) {
    case Code::Int2: return 2;
    case Code::Int3: return 3;
    case Code::Int4:
    case Code::E2M1: return 4;
    case Code::Int8:
    case Code::E4M3: return 8;
    case Code::BF16:
    case Code::F16: return 16;
    default: return 32;
  }
}

constexpr bool is_integer(Code code) { return code <= Code::Int8; }

/// Whether the code is an unquantized value, which has no scale.
constexpr bool is_plain(Code code) { return code >= Code::BF16; }

/// Bytes per code once unpacked: one for every quantized code.
constexpr int unpacked_bytes(Code code) { return is_plain(code) ? bits_of(code) / 8 : 1; }

/// The zero point of a symmetric weight.
constexpr int midpoint(Code code) { return is_integer(code) ? 1 << (bits_of(code) - 1) : 0; }

/// The integer code of that width. Throws unless `bits` is 2, 3, 4 or 8.
Code integer_code(int64_t bits);

/// "int4", "e4m3", "bf16" and so on.
std::string_view to_string(Code code);

/// How a checkpoint declares that a layer's input is rounded. docs/numerics.md has the formulas.
struct InputFormat {
  enum class Type : uint8_t { None, Int8, E4M3, E2M1 };
  enum class Scaling : uint8_t { Static, PerToken, PerGroup };
  /// How a computed scale is stored.
  enum class ScaleType : uint8_t { F32, PowerOfTwo, E4M3 };

  Type type = Type::None;
  Scaling scaling = Scaling::PerToken;
  ScaleType scale_type = ScaleType::F32;
  bool asymmetric = false;  ///< Int8 with a zero point.
  int32_t group_size = 0;   ///< Inputs per scale, for `PerGroup`.
  int32_t zero_point = 0;   ///< For `Static` and `asymmetric`.
  float scale = 1;          ///< The `Static` scale, or the global scale above `ScaleType::E4M3`.
  float max_magnitude = 0;  ///< Caps the magnitude that a scale is computed from; 0 is no cap.

  constexpr bool is_quantized() const { return type != Type::None; }
  friend constexpr bool operator==(const InputFormat&, const InputFormat&) = default;
};

/// "none", "int8 per token", "e4m3 static" and so on.
std::string to_string(const InputFormat& format);

/// The kind of a weight, apart from its shape and values.
struct Scheme {
  Code code = Code::BF16;
  int64_t group_size = 0;  ///< Columns that share a scale; 0 is a whole row.
  int64_t block_rows = 1;  ///< Rows that share a scale; 0 is all of them.
  DType scale_type = DType::F32;
  bool zero_points = false;
  bool act_order = false;  ///< A table assigns columns to groups.
  InputFormat input{};

  friend constexpr bool operator==(const Scheme&, const Scheme&) = default;
};

/// The name that `quantize` takes, such as "int4-g128" or "fp8-block", where there is one.
/// Otherwise a name in the same style, such as "int4-g32-asym-actorder".
std::string to_string(const Scheme& scheme);

}  // namespace sprat
