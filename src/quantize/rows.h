#pragma once

// Quantizing a matrix a band of rows at a time.

#include <optional>
#include <span>

#include "sprat/executor.h"
#include "sprat/weight.h"

namespace sprat {

struct QuantizedRows {
  Tensor codes;          ///< U8 [rows, bytes]: each row is a stream of bits.
  Tensor scales;         ///< [blocks, groups].
  float multiplier = 1;  ///< NVFP4's global scale, which the scales are divided by.
};

/// Where a band lies in its matrix.
struct BandOrigin {
  int64_t first_row = 0;  ///< For messages. The band starts a block of scales.
  /// What NVFP4's global scale is made from, if not from the band's own largest magnitude.
  std::optional<float> largest_magnitude{};
};

/// `band` is a matrix that `Weight::plain` takes.
QuantizedRows quantize_rows(const Tensor& band, const Scheme& scheme, BandOrigin origin,
                            Executor& executor);

/// The type of the scales that a matrix of `dtype` gets.
constexpr DType scale_type_for(const Scheme& scheme, DType dtype) {
  return scheme.code == Code::E2M1 ? scheme.scale_type : dtype;
}

/// Compares bits, which vectorizes and puts infinity and NaN above every finite value.
float larger_magnitude(float magnitude, std::span<const float> values);

/// The type of an unquantized code.
constexpr DType type_of_plain(Code code) {
  if (code == Code::F32) return DType::F32;
  return code == Code::F16 ? DType::F16 : DType::BF16;
}

/// A copy of some rows of an unquantized weight, which may be a strided part of a stack of experts.
Tensor plain_rows(const Weight& weight, Range rows);

}  // namespace sprat
