#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cpu/moe/layer.h"
#include "hybrid/kind.h"
#include "hybrid/placement.h"
#include "hybrid/resources.h"

namespace sprat::hybrid {

/// Holds each of a layer's experts once: in one of the GPU's places, or in one of the CPU's. The
/// layer's GPU is current in every call.
class Store {
 public:
  Store(std::span<const Expert> experts, const MoeOptions& options, const PackContext& context);

  std::span<const Kind> kinds() const { return kinds_; }
  int experts() const { return static_cast<int>(records_.size()); }
  int gpu_places() const { return gpu_places_; }
  std::vector<int32_t> gpu_experts() const;
  size_t gpu_bytes() const { return gpu_bytes_; }
  size_t host_bytes() const { return slots_->size() + outlines_->size(); }
  /// Whether the GPU can copy the CPU's experts without the calling thread's help.
  bool can_stream() const { return can_stream_; }

  /// On the GPU: the place of each expert.
  const int32_t* places() const { return places_; }

  /// A layer over the CPU's experts as they will be after `swaps`.
  std::unique_ptr<cpu::ExpertLayer> cpu_layer(std::span<const Swap> swaps = {}) const;

  /// The best of each kind's, best first.
  std::vector<Swap> best_swaps(std::span<const int64_t> routes, int64_t most) const;

  /// Nothing may be using the experts. `scratch` is on the GPU, and has `swap_bytes`.
  void swap(std::span<const Swap> swaps, std::byte* scratch, const Kernels& kernels, Stream stream);
  size_t swap_bytes() const;

 private:
  void assign_places(std::span<const int32_t> gpu_experts);
  void pack_for_gpu(std::span<const Expert> experts, bool is_interleaved,
                    const PackContext& context);
  void pack_for_cpu(std::span<const Expert> experts, const PackContext& context);
  void upload_places(Stream stream) const;
  const Kind& kind_at(int64_t place) const;
  int32_t place_of(int32_t expert) const;
  std::span<const int32_t> experts_at(Range places) const;

  MoeOptions options_;
  const cpu::KernelSet& cpu_kernels_;
  std::vector<std::optional<ExpertRecord>> records_;  ///< Of each expert.
  std::vector<int32_t> expert_at_;                    ///< Each place.
  int gpu_places_ = 0;
  std::vector<Kind> kinds_;

  std::shared_ptr<void> gpu_memory_;
  size_t gpu_bytes_ = 0;
  int32_t* places_ = nullptr;
  std::optional<HostPages> slots_;
  std::optional<HostPages> outlines_;
  bool can_stream_ = false;
};

}  // namespace sprat::hybrid
