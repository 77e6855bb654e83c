#pragma once

// What the layers call. It needs no CUDA header, and a build without CUDA has it too.

#include <memory>
#include <span>
#include <string_view>

#include "core/packed_experts.h"
#include "core/packed_segment.h"
#include "core/segment.h"
#include "sprat/kv_cache.h"
#include "sprat/router.h"

namespace sprat::cuda {

bool is_built();

/// Only in a build without CUDA.
[[noreturn]] void refuse_without_cuda(int device);

int device_count();

/// "hopper" or "portable", from the GPU and `SPRAT_CUDA_KERNELS`. Throws if sprat cannot use it.
std::string_view kernel_path(int device);

std::shared_ptr<void> allocate(size_t bytes, int device);

/// Copies between the host and a GPU, either way, in order with the default stream.
void copy(void* target, const void* source, size_t bytes, int device);

/// `bias` is empty or has a value for each row. The result keeps the kernels that `kernel_path`
/// names now.
std::unique_ptr<PackedSegment> pack(const Segment& segment, std::span<const float> bias,
                                    Activations activations, int device,
                                    const PackContext& context);

/// As in sprat/kv_cache.h, with checked arguments and at least one element.
void store_kv(const ConstKvView& states, const KvScaleView& scales, const KvView& cache,
              const RunContext& context);
void load_kv(const ConstKvView& cache, const KvScaleView& scales, const KvView& states,
             const RunContext& context);

/// As in sprat/router.h, with checked arguments and at least one token.
void route(const ConstMatrixView& logits, const RouterOptions& options, const MatrixView& ids,
           const MatrixView& weights, const RunContext& context);

/// The experts have been checked: they have one shape, and a gate exactly if the activation does.
std::unique_ptr<PackedExperts> pack_experts(std::span<const Expert> experts,
                                            const MoeOptions& options, const PackContext& context);

}  // namespace sprat::cuda
