#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "core/segment.h"
#include "cpu/layout.h"
#include "sprat/context.h"

namespace sprat::cpu {

/// A segment in the packed layout, and what its input needs to match it.
struct PackedWeight {
  Layout layout;
  std::shared_ptr<void> memory;
  size_t nbytes = 0;

  int64_t input_columns = 0;
  InputFormat input_format;
  std::vector<float> input_scales;
  std::vector<int32_t> source_columns;  ///< As in `ColumnPlan`.

  int64_t panels() const { return ceil_div(layout.rows, kPanelRows); }
  std::byte* panel(int64_t index) const {
    return static_cast<std::byte*>(memory.get()) + index * layout.panel_bytes;
  }
};

struct UnpackedWeight {
  Segment segment;
  std::span<const float> bias;  ///< Empty, or a value for each row.
  /// The plan of another device that the weight may move to; null for the CPU's own choice.
  const ColumnPlan* plan = nullptr;
};

/// All of a packed weight but its memory.
PackedWeight describe(const UnpackedWeight& source, const ColumnPlan& plan);

/// Packs the weights end to end in one allocation. Each thread unpacks only a panel at a time.
std::vector<PackedWeight> pack_weights(std::span<const UnpackedWeight> sources,
                                       const PackContext& context);

}  // namespace sprat::cpu
