#pragma once

#include <memory>

#include "core/packed_segment.h"
#include "cuda/stack.h"

namespace sprat::cuda {

/// A linear layer's schedule: one product with a stack of one weight.
class GpuSegment final : public PackedSegment {
 public:
  GpuSegment(std::unique_ptr<Stack> stack, Activations activations)
      : stack_(std::move(stack)), activations_(activations) {}

  size_t nbytes() const override { return stack_->nbytes(); }
  size_t workspace_bytes(int64_t tokens) const override { return stack_->workspace_bytes(tokens); }
  size_t workspace_bytes_for(const ConstMatrixView& x) const override;
  Activations activations(int64_t tokens) const override;
  std::string kernel(int64_t tokens, DType dtype) const override;
  void multiply(const ConstMatrixView& x, const MatrixView& y,
                const RunContext& context) const override;

  // For the tests and the benchmark, which run every candidate and not only the best.

  const Planner& planner() const { return stack_->planner(); }
  InputPath path(int64_t tokens, DType dtype) const;
  void multiply(const ConstMatrixView& x, const MatrixView& y, const RunContext& context,
                InputPath path, const Plan& plan) const;

 private:
  bool rounds_inputs(int tokens) const;

  std::unique_ptr<Stack> stack_;
  Activations activations_;
};

}  // namespace sprat::cuda
