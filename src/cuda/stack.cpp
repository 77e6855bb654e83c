#include "cuda/stack.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "cuda/prepare_launch.h"

namespace sprat::cuda {
namespace {

/// Products of two int8 values reach 2^14, so an int32 holds the sum of fewer than 2^17.
constexpr int kInt8SumLimit = 1 << 17;
/// A gather multiplies a row's number by the stride in 32 bits.
constexpr int64_t kLongestStrideBytes = std::numeric_limits<uint32_t>::max();

bool is_per_group(const InputFormat& format) {
  return format.is_quantized() && format.scaling == InputFormat::Scaling::PerGroup;
}

bool reads_stored_grid(const InputFormat& format) {
  return format.is_quantized() && (format.scaling == InputFormat::Scaling::Static ||
                                   format.scale_type == InputFormat::ScaleType::E4M3);
}

std::optional<Operand> native_operand(const Gpu& gpu, const PackedShape& shape) {
  const InputFormat& declared = shape.declared;
  if (shape.tile.has_zeros() || declared.asymmetric) return std::nullopt;
  const Format format = shape.format();
  if (declared.type == InputFormat::Type::Int8 && format.decodes_to(Operand::Int8) &&
      shape.tile.scale_bytes == 0 && !is_per_group(declared) && shape.columns < kInt8SumLimit) {
    return Operand::Int8;
  }
  const bool groups_are_chunks = format.code == Code::E4M3 &&
                                 declared.group_size == format.chunk_columns() &&
                                 shape.source_columns_offset == 0;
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

/// Where the prepare stage's results lie. The operands come first.
struct Workspace {
  Workspace(const PackedShape& shape, int64_t tokens, Operand operand)
      : token_scales(tokens * shape.packed_columns() * size_of(operand)),
        group_scales(token_scales + tokens * sizeof(float)) {
    const InputFormat& rounding = shape.declared;
    const int64_t groups =
        is_per_group(rounding) ? ceil_div<int64_t>(shape.columns, rounding.group_size) : 0;
    const size_t grid_bytes = groups * tokens * sizeof(float);
    group_zero_points = group_scales + grid_bytes;
    bytes = group_zero_points + (rounding.asymmetric ? grid_bytes : 0);
  }

  size_t token_scales;
  size_t group_scales;
  size_t group_zero_points;
  size_t bytes;
};

template <class T>
const T* section(const std::byte* image, size_t offset) {
  return offset == 0 ? nullptr : reinterpret_cast<const T*>(image + offset);
}

}  // namespace

Stack::Stack(const Gpu& gpu, const PackedShape& shape, std::shared_ptr<void> memory, size_t nbytes,
             Places places)
    : planner_(gpu, shape),
      memory_(std::move(memory)),
      places_(places),
      nbytes_(nbytes),
      native_(native_operand(gpu, shape)) {}

Stack::Stack(const Gpu& gpu, const PackedShape& shape, size_t lent_offset)
    : Stack(gpu, shape, nullptr, 0, {nullptr, static_cast<int64_t>(shape.stride())}) {
  lent_offset_ = lent_offset;
}

InputPath Stack::path(bool rounds, DType dtype) const {
  rounds &= declares_rounding();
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

bool Stack::always_prepares() const {
  return shape().source_columns_offset != 0 || shape().input_scales_offset != 0;
}

bool Stack::prepares_alike(InputPath path) const {
  return !always_prepares() && !(path.rounds && reads_stored_grid(shape().declared));
}

bool Stack::reads_in_place(const ConstMatrixView& x, InputPath path) const {
  return path.keeps_values && !always_prepares() && has_whole_rows(x, kPieceBytes) &&
         stride_bytes(x) <= kLongestStrideBytes;
}

size_t Stack::workspace_bytes(int64_t rows, Operand operand) const {
  return Workspace(shape(), rows, operand).bytes;
}

Inputs Stack::inputs(const ConstMatrixView& x, InputPath path, const RunContext& context,
                     const RoutedRows& routed, const std::byte* lent) const {
  if (!routed.reads_tokens && reads_in_place(x, path)) {
    return {.data = static_cast<const std::byte*>(x.data),
            .stride_bytes = stride_bytes(x),
            .row_bytes = static_cast<int>(x.columns) * size_of(x.dtype),
            .tokens = static_cast<int>(x.rows)};
  }
  const std::byte* image = first_image(lent);
  const bool is_routed = routed.routes.ids != nullptr;
  const int rows = is_routed ? routed.slots : static_cast<int>(x.rows);
  const Workspace layout(shape(), rows, path.operand);
  std::byte* workspace = context.workspace.data();
  const auto floats_at = [&](size_t offset) {
    return reinterpret_cast<float*>(workspace + offset);
  };
  const InputFormat rounding = path.rounds ? shape().declared : InputFormat{};
  // Codes rounded per token are small already.
  const bool is_bounded = path.rounds ? !is_per_group(rounding) : path.keeps_values;
  const int source_bytes = shape().columns * size_of(x.dtype);
  const Preparation job{.source = static_cast<const std::byte*>(x.data),
                        .source_stride_bytes = stride_bytes(x),
                        .columns = shape().columns,
                        .packed_columns = shape().packed_columns(),
                        .source_columns = section<int32_t>(image, shape().source_columns_offset),
                        .input_scales = section<float>(image, shape().input_scales_offset),
                        .rounding = rounding,
                        .stored_grid = reads_stored_grid(rounding)
                                           ? section<StoredGrid>(image, shape().grid_offset)
                                           : nullptr,
                        .group_lanes = group_lanes(shape(), rounding),
                        .fits_range = path.operand == Operand::F16 && !is_bounded,
                        .stages_row = shape().source_columns_offset != 0 &&
                                      source_bytes <= Preparation::kMostSharedBytes,
                        .operands = workspace,
                        .token_scales = floats_at(layout.token_scales),
                        .group_scales = floats_at(layout.group_scales),
                        .group_zero_points = floats_at(layout.group_zero_points),
                        .rows = rows,
                        .routes = routed.routes,
                        .places = places_,
                        .reads_tokens = routed.reads_tokens,
                        .jobs = is_routed ? routed.tokens * routed.routes.top_k : rows};
  const bool wrote_token_scales =
      launch_preparation(planner_.gpu(), planner_.kernels(), job, x, path, context.stream);

  const int row_bytes = job.packed_columns * size_of(path.operand);
  const bool has_chunk_scales = shape().has_chunk_scales(path.operand);
  return {.data = workspace,
          .stride_bytes = row_bytes,
          .row_bytes = row_bytes,
          .tokens = rows,
          .token_scales = wrote_token_scales && !path.keeps_values ? job.token_scales : nullptr,
          .chunk_scales = has_chunk_scales ? job.group_scales : nullptr};
}

Product Stack::product(const Inputs& inputs, const MatrixView& y, const std::byte* lent) const {
  const std::byte* image = first_image(lent);
  return {.weights = {.tiles = image,
                      .row_terms = section<RowTerms>(image, shape().row_terms_offset),
                      .layout = shape().tile,
                      .rows = shape().rows,
                      .panels = shape().panels,
                      .chunks = shape().chunks},
          .inputs = inputs,
          .outputs = {.data = static_cast<std::byte*>(y.data),
                      .stride_bytes = stride_bytes(y),
                      .dtype = y.dtype,
                      .stores_pairs = size_of(y.dtype) == 2 && has_whole_rows(y, 4),
                      .stores_pieces = size_of(y.dtype) == 2 && has_whole_rows(y, kPieceBytes)},
          .places = places_};
}

}  // namespace sprat::cuda
