#pragma once

// Building and running layers on the device of the current path.

#include <gtest/gtest.h>
#ifdef SPRAT_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include <algorithm>
#include <cstring>

#include "sprat/linear.h"
#include "sprat/reference.h"
#include "support/matrices.h"
#include "support/paths.h"

namespace sprat::test {

/// A copy of some bytes on a device.
class DeviceBytes {
 public:
  DeviceBytes(std::span<const uint8_t> bytes, Device device)
      : device_(device), size_(bytes.size()), memory_(allocate(size_, device)) {
    copy(memory_.get(), bytes.data());
  }

  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }

  /// Waits for the default stream.
  std::vector<uint8_t> read() const {
    std::vector<uint8_t> bytes(size_);
    copy(bytes.data(), memory_.get());
    return bytes;
  }

 private:
  void copy(void* to, const void* from) const {
    if (!device_.is_cuda()) std::memcpy(to, from, size_);
#ifdef SPRAT_WITH_CUDA
    if (device_.is_cuda()) {
      ASSERT_EQ(cudaMemcpy(to, from, size_, cudaMemcpyDefault), cudaSuccess);
    }
#endif
  }

  Device device_;
  size_t size_;
  std::shared_ptr<void> memory_;
};

/// A layer of one weight or several, on the device of the current path.
template <class Weights>
Linear layer_of(const Weights& weights, LinearOptions options = {}) {
  options.device = OnEachPath::device();
  return Linear(weights, options);
}

/// Calls `forward(x, y, workspace)` on the device with a poisoned workspace of `needed` bytes, and
/// expects it to write nothing past that, nor around its output's rows.
template <class Forward>
Matrix run_guarded(Device device, const Matrix& x, int64_t outputs, size_t needed,
                   Forward forward) {
  // Rows of 16-bit outputs start on 16 bytes, on 4 or on 2.
  const int64_t guard = x.rows % 4 == 0 ? 72 : 66 + x.rows % 2;
  const auto is_poison = [](uint8_t byte) { return byte == Matrix::kPoison; };
  Matrix guarded(x.dtype, x.rows, guard + outputs + guard);
  const DeviceBytes input(x.bytes, device);
  const DeviceBytes output(guarded.bytes, device);
  const DeviceBytes workspace(std::vector(needed + guard, Matrix::kPoison), device);
  forward(ConstMatrixView{input.data(), x.dtype, x.rows, x.columns, device, x.row_stride},
          MatrixView{output.data() + guarded.offset(0, guard), x.dtype, x.rows, outputs, device,
                     guarded.row_stride},
          std::span(workspace.data(), needed));

  guarded.bytes = output.read();
  Matrix result(x.dtype, x.rows, outputs);
  const int64_t row_bytes = outputs * size_of(x.dtype);
  for (int64_t row = 0; row < x.rows; ++row) {
    uint8_t* written = &guarded.bytes[guarded.offset(row, guard)];
    std::copy_n(written, row_bytes, &result.bytes[result.offset(row, 0)]);
    std::fill_n(written, row_bytes, Matrix::kPoison);
  }
  EXPECT_TRUE(std::ranges::all_of(guarded.bytes, is_poison)) << "wrote outside the output";
  const std::vector<uint8_t> used = workspace.read();
  EXPECT_TRUE(std::ranges::all_of(std::span(used).last(guard), is_poison))
      << "wrote past the workspace";
  return result;
}

/// Runs a layer in just the workspace that it asks for.
inline Matrix run(const Linear& layer, const Matrix& x, Executor& executor = openmp_executor()) {
  const size_t needed = layer.workspace_bytes(x.view());
  EXPECT_LE(needed, layer.workspace_bytes(x.rows));
  return run_guarded(
      layer.device(), x, layer.out_features(), needed,
      [&](const ConstMatrixView& in, const MatrixView& out, std::span<std::byte> workspace) {
        layer.forward(in, out, {.workspace = workspace, .executor = &executor});
      });
}

/// The error of a layer of one weight, against the reference with the rounding that it reports.
inline double error_of(const Weight& weight, const Matrix& x, const LinearOptions& options = {}) {
  const Linear layer = layer_of(weight, options);
  const bool declared =
      layer.launches(x.rows, x.dtype).front().activations == Activations::Declared;
  return relative_error(
      run(layer, x).values(),
      reference::linear(weight, x.view(), declared ? Activations::Declared : Activations::Wide,
                        options.bias));
}

}  // namespace sprat::test
