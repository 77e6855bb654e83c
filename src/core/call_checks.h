#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

#include "sprat/context.h"
#include "sprat/tensor.h"

namespace sprat {

/// Keeps every GPU grid within its limits.
inline constexpr int64_t kMostTokens = int64_t{1} << 25;

inline constexpr DType kActivationTypes[] = {DType::F32, DType::F16, DType::BF16};

/// Checks the arguments of one call of the layer `name`. It allocates only to throw.
struct CallChecks {
  std::string_view name;
  Device device;

  /// A usable matrix on the layer's device, of one of `types`.
  void matrix(std::string_view role, const ConstMatrixView& view,
              std::span<const DType> types = kActivationTypes) const;
  /// The same, of this shape.
  void matrix(std::string_view role, const ConstMatrixView& view, int64_t rows, int64_t columns,
              std::span<const DType> types = kActivationTypes) const;

  void activations(std::string_view role, const ConstMatrixView& view, int64_t features) const;
  /// The output of a layer whose input is `x`.
  void output(const MatrixView& y, const ConstMatrixView& x, int64_t features) const;

  /// For a question about a call, which has no matrices.
  void batch(int64_t tokens, DType dtype) const;

  void workspace(const RunContext& context, size_t needed) const;
};

constexpr ConstMatrixView read_only(const MatrixView& view) {
  return {view.data, view.dtype, view.rows, view.columns, view.device, view.row_stride};
}

template <class View>
View rows_of(View view, Range rows) {
  using Byte = std::conditional_t<std::is_same_v<View, MatrixView>, std::byte, const std::byte>;
  view.data = static_cast<Byte*>(view.data) + rows.begin * view.row_stride * size_of(view.dtype);
  view.rows = rows.size();
  return view;
}

}  // namespace sprat
