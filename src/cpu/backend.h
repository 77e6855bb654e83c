#pragma once

// What the layers call. Nothing else in this folder is included from outside it.

#include <memory>
#include <span>
#include <string_view>

#include "core/packed_segment.h"
#include "core/segment.h"

namespace sprat::cpu {

/// The best instruction set that this CPU has and `SPRAT_ISA` allows.
std::string_view kernel_path();

/// `bias` is empty or has a value for each row. The result keeps the instruction set that
/// `kernel_path` names now.
std::unique_ptr<PackedSegment> pack(const Segment& segment, std::span<const float> bias,
                                    Activations activations, const PackContext& context);

}  // namespace sprat::cpu
