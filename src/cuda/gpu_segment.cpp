#include "cuda/gpu_segment.h"

#include "cuda/backend.h"
#include "cuda/cost_model.h"
#include "cuda/stacking.h"

namespace sprat::cuda {

bool GpuSegment::rounds_inputs(int tokens) const {
  if (activations_ == Activations::Wide) return false;
  if (activations_ == Activations::Declared) return stack_->declares_rounding();
  if (!stack_->rounds_natively()) return false;
  const double rounding = stack_->always_prepares()
                              ? 0
                              : prepare_microseconds(planner().gpu(), stack_->shape(), tokens);
  return planner().least_microseconds({tokens, stack_->path(true, DType::BF16).operand}) +
             rounding <
         planner().least_microseconds({tokens, Operand::BF16});
}

InputPath GpuSegment::path(int64_t tokens, DType dtype) const {
  return stack_->path(rounds_inputs(static_cast<int>(tokens)), dtype);
}

size_t GpuSegment::workspace_bytes_for(const ConstMatrixView& x) const {
  const InputPath taken = path(x.rows, x.dtype);
  return stack_->reads_in_place(x, taken) ? 0 : stack_->workspace_bytes(x.rows, taken.operand);
}

Activations GpuSegment::activations(int64_t tokens) const {
  return path(tokens, DType::BF16).rounds ? Activations::Declared : Activations::Wide;
}

std::string GpuSegment::kernel(int64_t tokens, DType dtype) const {
  return to_string(planner().best({static_cast<int>(tokens), path(tokens, dtype).operand}));
}

void GpuSegment::multiply(const ConstMatrixView& x, const MatrixView& y,
                          const RunContext& context) const {
  const InputPath taken = path(x.rows, x.dtype);
  multiply(x, y, context, taken, planner().best({static_cast<int>(x.rows), taken.operand}));
}

void GpuSegment::multiply(const ConstMatrixView& x, const MatrixView& y, const RunContext& context,
                          InputPath path, const Plan& plan) const {
  const DeviceGuard guard(planner().gpu().index);
  plan.launch(stack_->product(stack_->inputs(x, path, context), y), context.stream);
}

std::unique_ptr<PackedSegment> pack(const Segment& segment, std::span<const float> bias,
                                    Activations activations, int device,
                                    const PackContext& context) {
  const Gpu gpu = Gpu::open(device);
  const auto source = [&](size_t /*index*/) {
    return ImageSource{segment, {bias.begin(), bias.end()}};
  };
  return std::make_unique<GpuSegment>(std::move(stack_images(1, source, gpu, context).front()),
                                      activations);
}

}  // namespace sprat::cuda
