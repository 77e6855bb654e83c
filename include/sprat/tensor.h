#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "sprat/device.h"
#include "sprat/dtype.h"

namespace sprat {

/// The indices [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  friend constexpr bool operator==(Range, Range) = default;
};

/// A contiguous, read-only tensor in host memory. `data` need not be aligned.
struct Tensor {
  std::string name;  ///< For error messages.
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  const std::byte* data = nullptr;
  std::shared_ptr<const void> owner;  ///< Keeps `data` alive; null if the caller does.

  /// A tensor that owns `values`, whose bytes are read as `dtype`.
  template <class T>
  static Tensor owning(DType dtype, std::vector<int64_t> shape, std::vector<T> values) {
    auto owner = std::make_shared<const std::vector<T>>(std::move(values));
    return {"", dtype, std::move(shape), reinterpret_cast<const std::byte*>(owner->data()), owner};
  }

  int64_t elements() const;
  int64_t nbytes() const { return elements() * size_of(dtype); }

  /// The elements of a floating-point tensor, as fp32.
  std::vector<float> to_floats() const;
};

/// "[128, 256]".
std::string to_string(std::span<const int64_t> shape);

/// A borrowed row-major matrix on any device. Elements of a row are adjacent.
template <class Pointer>
struct BasicMatrixView {
  Pointer data = nullptr;
  DType dtype = DType::F32;
  int64_t rows = 0;
  int64_t columns = 0;
  Device device = Device::cpu();
  int64_t row_stride = columns;  ///< In elements.
};

using MatrixView = BasicMatrixView<void*>;
using ConstMatrixView = BasicMatrixView<const void*>;

}  // namespace sprat
