#pragma once

#include <memory>
#include <span>

#include "cuda/gpu_experts.h"
#include "hybrid/expert_record.h"

namespace sprat::hybrid {

/// A layer's experts of one format; most layers have one kind. It has a fixed range of the layer's
/// places on each device, so addresses in a captured graph hold whichever experts take them.
struct Kind {
  /// The layer has that many experts, and its GPU is current.
  Kind(ExpertFormat its_format, Range on_gpu, Range on_cpu, int64_t experts,
       const MoeOptions& options);

  /// Of one image of experts in a block that is lent to `layer`, from the block's `first`.
  Conversion conversion(int image, const cuda::GpuExperts& layer, std::byte* block,
                        int first = 0) const;

  ExpertFormat format;
  Range gpu_places;
  Range cpu_places;
  int batch_experts = 0;  ///< How many stream through the GPU together.
  /// Each is null if it would have no experts.
  std::unique_ptr<cuda::GpuExperts> resident;
  std::unique_ptr<cuda::GpuExperts> streamed;

  // Set by their owner.
  std::byte* images = nullptr;    ///< Lent to `resident`.
  std::byte* slots = nullptr;     ///< In host memory.
  std::byte* outlines = nullptr;  ///< Likewise, of the experts in those slots.

 private:
  std::vector<Conversion> conversions_;
};

/// Where a pass over some tokens keeps its buffers. The products' own workspace comes first.
struct PassSpace {
  PassSpace(std::span<const Kind> kinds, int64_t tokens, int64_t top_k, bool streams);

  size_t bytes = 0;
  size_t route_places = 0;
  size_t sums = 0;
  /// A batch arrives in one while the one before it is converted and multiplied.
  struct Landing {
    size_t slots = 0;
    size_t outlines = 0;
  } landings[2];
  size_t images = 0;
};

/// Each pass streams every expert again, and its sums grow with its tokens.
inline constexpr int64_t kMostStreamedTokens = 16384;

}  // namespace sprat::hybrid
