#pragma once

#include <optional>
#include <vector>

#include "sprat/weight.h"

namespace sprat {

/// down(activation(gate(x), up(x))). Each weight has a format and scales of its own.
struct Expert {
  std::optional<Weight> gate;      ///< [intermediate, hidden]; none for an ungated activation.
  Weight up;                       ///< [intermediate, hidden].
  Weight down;                     ///< [hidden, intermediate].
  std::vector<float> gate_bias{};  ///< Each is empty, or has a value for every row.
  std::vector<float> up_bias{};
  std::vector<float> down_bias{};

  /// One rank's share under tensor parallelism: any range of the intermediate width. The outputs
  /// of slices that cover the width add up to the expert's, since only the slice that starts at 0
  /// keeps the down bias.
  ///
  /// A range of an act-order `down` would hold a few columns of every group, each padded when it is
  /// packed. So the whole width is first put in `down.group_order()`, and the range counts in that
  /// order, unless `down` declares that its input is rounded in groups.
  Expert slice(Range intermediate) const;
};

}  // namespace sprat
