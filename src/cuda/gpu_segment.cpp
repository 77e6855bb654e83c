#include "cuda/gpu_segment.h"

#include <algorithm>
#include <bit>

#include "cuda/backend.h"
#include "cuda/cost_model.h"
#include "cuda/prepare.h"

namespace sprat::cuda {
namespace {

/// Products of two int8 values reach 2^14, so an int32 holds the sum of fewer than 2^17.
constexpr int kInt8SumLimit = 1 << 17;
/// The widest block of tokens, whose scales are copied whole.
constexpr int64_t kTokenPadding = 256;

bool is_per_group(const InputFormat& format) {
  return format.is_quantized() && format.scaling == InputFormat::Scaling::PerGroup;
}

std::optional<Operand> native_operand(const Gpu& gpu, const PackedShape& shape,
                                      const InputFormat& declared) {
  if (shape.tile.has_zeros() || declared.asymmetric) return std::nullopt;
  const Format format = shape.format();
  if (declared.type == InputFormat::Type::Int8 && format.decodes_to(Operand::Int8) &&
      shape.tile.scale_bytes == 0 && !is_per_group(declared) && shape.columns < kInt8SumLimit) {
    return Operand::Int8;
  }
  const bool groups_are_chunks =
      declared.group_size == format.chunk_columns() && shape.source_columns_offset == 0;
  if (declared.type == InputFormat::Type::E4M3 && format.decodes_to(Operand::E4M3) &&
      gpu.uses_wgmma && (!is_per_group(declared) || groups_are_chunks)) {
    return Operand::E4M3;
  }
  return std::nullopt;
}

int group_lanes(const PackedShape& shape, const InputFormat& rounding) {
  const unsigned lanes = rounding.group_size / Preparation::kPieceColumns;
  const bool is_whole = rounding.group_size % Preparation::kPieceColumns == 0 &&
                        std::has_single_bit(lanes) && lanes <= kWarpLanes;
  return is_whole && shape.source_columns_offset == 0 ? static_cast<int>(lanes) : 0;
}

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

}  // namespace

/// Where the prepare stage's results lie. The operands come first.
struct GpuSegment::Workspace {
  Workspace(const PackedShape& shape, const InputFormat& rounding, int64_t tokens, Operand operand)
      : padded_tokens(round_up(tokens, kTokenPadding)),
        token_scales(tokens * shape.packed_columns() * size_of(operand)),
        group_scales(token_scales + padded_tokens * sizeof(float)) {
    const int64_t groups =
        is_per_group(rounding) ? ceil_div<int64_t>(shape.columns, rounding.group_size) : 0;
    const size_t grid_bytes = groups * padded_tokens * sizeof(float);
    group_zero_points = group_scales + grid_bytes;
    bytes = group_zero_points + (rounding.asymmetric ? grid_bytes : 0);
  }

  int64_t padded_tokens;
  size_t token_scales;
  size_t group_scales;
  size_t group_zero_points;
  size_t bytes;
};

GpuSegment::GpuSegment(const Gpu& gpu, const PackedShape& shape, std::shared_ptr<void> memory,
                       const InputFormat& declared, Activations activations)
    : planner_(gpu, shape),
      memory_(std::move(memory)),
      declared_(activations == Activations::Wide ? InputFormat{} : declared),
      activations_(activations),
      native_(native_operand(gpu, shape, declared_)) {}

template <class T>
const T* GpuSegment::section(size_t offset) const {
  if (offset == 0) return nullptr;
  return reinterpret_cast<const T*>(static_cast<const std::byte*>(memory_.get()) + offset);
}

bool GpuSegment::rounds_inputs(int64_t tokens) const {
  if (activations_ == Activations::Declared) return declared_.is_quantized();
  if (!native_) return false;  // Emulated rounding only adds work.
  const int count = static_cast<int>(tokens);
  const bool always_prepares =
      shape().source_columns_offset != 0 || shape().input_scales_offset != 0;
  const double rounding =
      always_prepares ? 0 : prepare_microseconds(planner_.gpu(), shape(), count);
  return planner_.least_microseconds(count, *native_) + rounding <
         planner_.least_microseconds(count, Operand::BF16);
}

GpuSegment::Route GpuSegment::route(int64_t tokens, DType dtype) const {
  const bool rounds = rounds_inputs(tokens);
  if (rounds && native_) return {.operand = *native_, .rounds = true};
  const Format format = shape().format();
  const Operand own = dtype == DType::BF16 ? Operand::BF16 : Operand::F16;
  if (!rounds && dtype != DType::F32 && shape().input_scales_offset == 0 &&
      format.decodes_to(own)) {
    return {.operand = own, .keeps_values = true};
  }
  // Whatever has to be rounded anyway goes to fp16, which keeps three more bits.
  return {.operand = format.decodes_to(Operand::F16) ? Operand::F16 : Operand::BF16,
          .rounds = rounds};
}

bool GpuSegment::reads_in_place(const ConstMatrixView& x, Route route) const {
  return route.keeps_values && shape().source_columns_offset == 0 && has_whole_rows(x, kPieceBytes);
}

size_t GpuSegment::workspace_bytes(int64_t tokens) const {
  return Workspace(shape(), declared_, tokens, Operand::F16).bytes;
}

size_t GpuSegment::workspace_bytes_for(const ConstMatrixView& x) const {
  const Route taken = route(x.rows, x.dtype);
  return reads_in_place(x, taken) ? 0 : Workspace(shape(), declared_, x.rows, taken.operand).bytes;
}

Activations GpuSegment::activations(int64_t tokens) const {
  return rounds_inputs(tokens) ? Activations::Declared : Activations::Wide;
}

std::string GpuSegment::kernel(int64_t tokens, DType dtype) const {
  return to_string(planner_.best(static_cast<int>(tokens), route(tokens, dtype).operand));
}

Inputs GpuSegment::prepare(const ConstMatrixView& x, Route route, const RunContext& context) const {
  const Operand operand = route.operand;
  const Workspace layout(shape(), declared_, x.rows, operand);
  std::byte* workspace = context.workspace.data();
  const auto floats_at = [&](size_t offset) {
    return reinterpret_cast<float*>(workspace + offset);
  };
  const InputFormat rounding = route.rounds ? declared_ : InputFormat{};
  // Codes rounded per token are small already.
  const bool is_bounded = route.rounds ? !is_per_group(rounding) : route.keeps_values;
  const int source_bytes = shape().columns * size_of(x.dtype);
  const Preparation job{.source = static_cast<const std::byte*>(x.data),
                        .source_stride_bytes = stride_bytes(x),
                        .columns = shape().columns,
                        .packed_columns = shape().packed_columns(),
                        .source_columns = section<int32_t>(shape().source_columns_offset),
                        .input_scales = section<float>(shape().input_scales_offset),
                        .rounding = rounding,
                        .group_lanes = group_lanes(shape(), rounding),
                        .fits_range = operand == Operand::F16 && !is_bounded,
                        .stages_row = shape().source_columns_offset != 0 &&
                                      source_bytes <= Preparation::kMostSharedBytes,
                        .operands = workspace,
                        .token_scales = floats_at(layout.token_scales),
                        .group_scales = floats_at(layout.group_scales),
                        .group_zero_points = floats_at(layout.group_zero_points),
                        .padded_tokens = layout.padded_tokens};
  const int threads =
      std::min(round_up(job.packed_columns / Preparation::kPieceColumns, kWarpLanes),
               Preparation::kMostThreads);
  planner_.kernels()
      .prepare(x.dtype, operand)
      .launch({.grid = {static_cast<unsigned>(x.rows)},
               .block = {static_cast<unsigned>(threads)},
               .shared_bytes = job.stages_row ? source_bytes : 0},
              context.stream, job);
  const int row_bytes = job.packed_columns * size_of(operand);
  return {
      .data = workspace,
      .stride_bytes = row_bytes,
      .row_bytes = row_bytes,
      .tokens = static_cast<int>(x.rows),
      .token_scales = job.token_scales,
      .chunk_scales = size_of(operand) == 1 && is_per_group(rounding) ? job.group_scales : nullptr,
      .padded_tokens = layout.padded_tokens};
}

void GpuSegment::multiply(const ConstMatrixView& x, const MatrixView& y,
                          const RunContext& context) const {
  const Route taken = route(x.rows, x.dtype);
  multiply(x, y, context, taken, planner_.best(static_cast<int>(x.rows), taken.operand));
}

void GpuSegment::multiply(const ConstMatrixView& x, const MatrixView& y, const RunContext& context,
                          Route route, const Plan& plan) const {
  const DeviceGuard guard(planner_.gpu().index);
  const Weights weights{.tiles = static_cast<const std::byte*>(memory_.get()),
                        .row_terms = section<RowTerms>(shape().row_terms_offset),
                        .layout = shape().tile,
                        .rows = shape().rows,
                        .panels = shape().panels,
                        .chunks = shape().chunks};
  const Inputs inputs = reads_in_place(x, route)
                            ? Inputs{.data = static_cast<const std::byte*>(x.data),
                                     .stride_bytes = stride_bytes(x),
                                     .row_bytes = shape().columns * size_of(x.dtype),
                                     .tokens = static_cast<int>(x.rows)}
                            : prepare(x, route, context);
  const Outputs outputs{.data = static_cast<std::byte*>(y.data),
                        .stride_bytes = stride_bytes(y),
                        .dtype = y.dtype,
                        .stores_pairs = size_of(y.dtype) == 2 && has_whole_rows(y, 4)};
  plan.launch({weights, inputs, outputs}, context.stream);
}

std::unique_ptr<PackedSegment> pack(const Segment& segment, std::span<const float> bias,
                                    Activations activations, int device,
                                    const PackContext& context) {
  const Gpu gpu = Gpu::open(device);
  const PackedImage image = pack_image(segment, bias, *context.executor);
  std::shared_ptr<void> memory = allocate_packed(context, image.shape.bytes, Device::cuda(device));
  const DeviceGuard guard(device);
  auto* stream = static_cast<cudaStream_t>(context.stream);
  check(cudaMemcpyAsync(memory.get(), image.data.get(), image.shape.bytes, cudaMemcpyHostToDevice,
                        stream),
        "upload a weight");
  // Kernels read weights before they wait for earlier work, so none may still be writing them.
  check(cudaStreamSynchronize(stream), "upload a weight");
  return std::make_unique<GpuSegment>(gpu, image.shape, std::move(memory), segment.input_format(),
                                      activations);
}

}  // namespace sprat::cuda
