#include "hybrid/kind.h"

#include <algorithm>

namespace sprat::hybrid {
namespace {

/// Only the last batch's products are not hidden behind a copy, so batches should be many. But each
/// costs several launches, and room in three buffers.
constexpr int64_t kBatches = 12;
constexpr int64_t kLeastBatchBytes = int64_t{4} << 20;
constexpr int64_t kMostBatchBytes = int64_t{96} << 20;
constexpr size_t kBufferAlignment = 256;

int batch_size(int64_t experts, int64_t expert_bytes) {
  const int64_t bytes =
      std::clamp(ceil_div(experts, kBatches) * expert_bytes, kLeastBatchBytes, kMostBatchBytes);
  return static_cast<int>(std::min(std::max<int64_t>(bytes / expert_bytes, 1), experts));
}

}  // namespace

Kind::Kind(ExpertFormat its_format, Range on_gpu, Range on_cpu, int64_t experts,
           const MoeOptions& options)
    : format(std::move(its_format)),
      gpu_places(on_gpu),
      cpu_places(on_cpu),
      batch_experts(batch_size(on_cpu.size(), static_cast<int64_t>(format.slot_bytes()))) {
  const auto layer_for = [&](int64_t held) -> std::unique_ptr<cuda::GpuExperts> {
    if (held == 0) return nullptr;
    return std::make_unique<cuda::GpuExperts>(format.shapes, held,
                                              options_for_share(options, held, experts));
  };
  resident = layer_for(on_gpu.size());
  streamed = layer_for(batch_experts);
  for (int image = 0; image < std::ssize(format.shapes); ++image) {
    conversions_.push_back(format.conversion(image));
  }
}

Conversion Kind::conversion(int image, const cuda::GpuExperts& layer, std::byte* block,
                            int first) const {
  Conversion job = conversions_[image];
  job.slots.stride = static_cast<int64_t>(format.slot_bytes());
  job.outlines.stride = static_cast<int64_t>(format.outline_bytes());
  job.images = {block + layer.lent_offset(image, first),
                static_cast<int64_t>(format.shapes[image].stride())};
  return job;
}

PassSpace::PassSpace(std::span<const Kind> kinds, int64_t tokens, int64_t top_k, bool streams) {
  size_t slot_bytes = 0;
  size_t outline_bytes = 0;
  size_t image_bytes = 0;
  for (const Kind& kind : kinds) {
    if (kind.resident) bytes = std::max(bytes, kind.resident->workspace_bytes(tokens, top_k));
    if (!streams || !kind.streamed) continue;
    bytes = std::max(bytes, kind.streamed->workspace_bytes(tokens, top_k));
    slot_bytes = std::max(slot_bytes, kind.batch_experts * kind.format.slot_bytes());
    outline_bytes = std::max(outline_bytes, kind.batch_experts * kind.format.outline_bytes());
    image_bytes = std::max(image_bytes, kind.batch_experts * kind.format.image_bytes());
  }
  const auto append = [&](size_t size) {
    bytes = round_up(bytes, kBufferAlignment) + size;
    return bytes - size;
  };
  const int hidden = kinds.front().format.shapes.back().rows;
  route_places = append(sizeof(int32_t) * tokens * top_k);
  sums = append(sizeof(float) * tokens * round_up(hidden, cuda::kThreadColumns));
  for (Landing& landing : landings) landing = {append(slot_bytes), append(outline_bytes)};
  images = append(image_bytes);
}

}  // namespace sprat::hybrid
