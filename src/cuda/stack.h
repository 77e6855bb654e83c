#pragma once

#include <memory>
#include <optional>
#include <span>

#include "cuda/planner.h"
#include "cuda/route_kernels.h"
#include "sprat/moe.h"

namespace sprat::cuda {

/// How inputs reach the matrix kernel.
struct InputPath {
  Operand operand = Operand::F16;
  bool rounds = false;  ///< As declared.
  /// The operands are the inputs themselves, though perhaps in another order.
  bool keeps_values = false;
};

/// In a mixture-of-experts call, which rows the prepare stage takes and where it puts them.
struct RoutedRows {
  Routes routes;  ///< Its weights, if any, multiply the inputs.
  int tokens = 0;
  int slots = 0;
  bool reads_tokens = false;  ///< The source has a row for each token, and not for each slot.
};

/// Packed weights of one shape and input format on a GPU: one for a linear layer, or those of
/// several experts. A product is a matrix kernel, after the prepare stage if the input is not
/// already what that kernel reads.
class Stack {
 public:
  /// `memory` holds the images at `places`, or is null for stand-ins, and `gpu` is the current
  /// device.
  Stack(const Gpu& gpu, const PackedShape& shape, std::shared_ptr<void> memory, size_t nbytes,
        Places places = {});
  /// A stack without memory. Each call lends it some, with the images from `lent_offset` on.
  Stack(const Gpu& gpu, const PackedShape& shape, size_t lent_offset);

  const Planner& planner() const { return planner_; }
  const PackedShape& shape() const { return planner_.weight(); }
  size_t nbytes() const { return nbytes_; }

  bool declares_rounding() const { return shape().declared.is_quantized(); }
  /// Whether the GPU multiplies rounded inputs in 8 bits. Emulated rounding only adds work.
  bool rounds_natively() const { return native_.has_value(); }

  /// With `rounds`, inputs are rounded if the weights declare it.
  InputPath path(bool rounds, DType dtype) const;

  /// Whether every input needs the prepare stage.
  bool always_prepares() const;
  /// Whether every expert makes the same of a token.
  bool prepares_alike(InputPath path) const;
  bool reads_in_place(const ConstMatrixView& x, InputPath path) const;
  /// Of the prepare stage; the most is for a 16-bit operand.
  size_t workspace_bytes(int64_t rows, Operand operand = Operand::F16) const;

  /// Queues the prepare stage, unless `x` is read in place. The stack's GPU is current.
  Inputs inputs(const ConstMatrixView& x, InputPath path, const RunContext& context,
                const RoutedRows& routed = {}, const std::byte* lent = nullptr) const;

  Product product(const Inputs& inputs, const MatrixView& y, const std::byte* lent = nullptr) const;

 private:
  const std::byte* first_image(const std::byte* lent) const {
    return memory_ ? static_cast<const std::byte*>(memory_.get()) : lent + lent_offset_;
  }

  Planner planner_;
  std::shared_ptr<void> memory_;
  size_t lent_offset_ = 0;
  Places places_;
  size_t nbytes_;
  std::optional<Operand> native_;
};

/// The stride of a single row is arbitrary, so it is replaced by one that any copy accepts.
template <class View>
int64_t stride_bytes(const View& view) {
  const int64_t size = size_of(view.dtype);
  return view.rows == 1 ? round_up(view.columns * size, kPieceBytes) : view.row_stride * size;
}

/// Whether every row starts and ends on a multiple of `bytes`.
template <class View>
bool has_whole_rows(const View& view, int bytes) {
  return reinterpret_cast<uintptr_t>(view.data) % bytes == 0 && stride_bytes(view) % bytes == 0 &&
         view.columns * size_of(view.dtype) % bytes == 0;
}

inline OutputRows output_rows(const MatrixView& y) {
  return {static_cast<std::byte*>(y.data), stride_bytes(y), y.dtype, static_cast<int>(y.columns),
          has_whole_rows(y, kThreadColumns * size_of(y.dtype))};
}

inline Routes routes_of(const Routing& routing, int experts, int first_id = 0) {
  return {.ids = routing.ids.data,
          .id_stride = routing.ids.row_stride,
          .has_wide_ids = routing.ids.dtype == DType::I64,
          .top_k = static_cast<int>(routing.ids.columns),
          .experts = experts,
          .first_id = first_id,
          .weights = static_cast<const std::byte*>(routing.weights.data),
          .weight_stride_bytes = stride_bytes(routing.weights),
          .weight_type = routing.weights.dtype};
}

}  // namespace sprat::cuda
