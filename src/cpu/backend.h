#pragma once

// What the layers call. Only hybrid layers include anything else in this folder.

#include <memory>
#include <span>
#include <string_view>

#include "core/packed_experts.h"
#include "core/packed_segment.h"
#include "core/segment.h"
#include "sprat/kv_cache.h"
#include "sprat/router.h"

namespace sprat::cpu {

/// The best instruction set that this CPU has and `SPRAT_ISA` allows.
std::string_view kernel_path();

/// `bias` is empty or has a value for each row. The result keeps the instruction set that
/// `kernel_path` names now.
std::unique_ptr<PackedSegment> pack(const Segment& segment, std::span<const float> bias,
                                    Activations activations, const PackContext& context);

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

}  // namespace sprat::cpu
