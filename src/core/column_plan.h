#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace sprat {

/// The run lengths that a device's kernels take. All are powers of two.
struct RunLimits {
  int shortest = 16;
  int longest = 128;
  /// Packed rows are a multiple of this many columns, and of the run length.
  int alignment = 16;
};

/// How a weight's columns are laid out once packed: sorted by group, and cut into runs of equal
/// length that each lie in one group. A group that does not fill its last run is padded with zero
/// weights. This one mechanism serves act-order, short groups, odd widths and cuts through a group.
struct ColumnPlan {
  int64_t columns = 0;  ///< Of the weight.
  int64_t packed_columns = 0;
  int run_length = 0;
  std::vector<int32_t> run_groups;  ///< The group of each run.
  /// The weight's column at each packed column, or -1 for padding. Empty in natural order, where
  /// packed column k is column k and padding only follows the last.
  std::vector<int32_t> source_columns;

  bool is_natural() const { return source_columns.empty(); }
  int64_t runs() const { return std::ssize(run_groups); }
};

/// Chooses the run length at which columns with these groups cost least to store and multiply.
ColumnPlan plan_columns(std::span<const int32_t> column_groups, RunLimits limits);

}  // namespace sprat
