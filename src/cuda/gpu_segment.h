#pragma once

#include <memory>
#include <optional>

#include "core/packed_segment.h"
#include "cuda/planner.h"

namespace sprat::cuda {

/// A packed weight on a GPU. A call is a matrix kernel, after the prepare stage if the input is
/// not already what that kernel reads.
class GpuSegment final : public PackedSegment {
 public:
  /// `memory` holds a `PackedImage` of that shape, and `gpu` is the current device.
  GpuSegment(const Gpu& gpu, const PackedShape& shape, std::shared_ptr<void> memory,
             const InputFormat& declared, Activations activations);

  size_t nbytes() const override { return shape().bytes; }
  size_t workspace_bytes(int64_t tokens) const override;
  size_t workspace_bytes_for(const ConstMatrixView& x) const override;
  Activations activations(int64_t tokens) const override;
  std::string kernel(int64_t tokens, DType dtype) const override;
  void multiply(const ConstMatrixView& x, const MatrixView& y,
                const RunContext& context) const override;

  // For the tests and the benchmark, which run every candidate and not only the best.

  /// How inputs of some count and type reach the matrix kernel.
  struct Route {
    Operand operand = Operand::F16;
    bool rounds = false;  ///< As declared.
    /// The operands are the inputs themselves, though perhaps in another order.
    bool keeps_values = false;
  };

  const Planner& planner() const { return planner_; }
  Route route(int64_t tokens, DType dtype) const;
  void multiply(const ConstMatrixView& x, const MatrixView& y, const RunContext& context,
                Route route, const Plan& plan) const;

 private:
  struct Workspace;

  const PackedShape& shape() const { return planner_.weight(); }
  template <class T>
  const T* section(size_t offset) const;
  bool rounds_inputs(int64_t tokens) const;
  bool reads_in_place(const ConstMatrixView& x, Route route) const;
  Inputs prepare(const ConstMatrixView& x, Route route, const RunContext& context) const;

  Planner planner_;
  std::shared_ptr<void> memory_;
  InputFormat declared_;
  Activations activations_;
  /// The 8-bit type in which this GPU multiplies the declared inputs, if it can.
  std::optional<Operand> native_;
};

}  // namespace sprat::cuda
