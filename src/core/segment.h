#pragma once

#include <span>
#include <vector>

#include "core/column_plan.h"
#include "sprat/weight.h"

namespace sprat {

/// Some rows of a segment, unpacked in the order of a column plan: what every packer starts from.
/// Padding, in rows or columns, holds codes whose weight is 0.
struct Band {
  std::vector<uint8_t> codes;     ///< [rows, packed columns], `unpacked_bytes` each.
  std::vector<float> scales;      ///< [rows, runs]; all 1 unless the segment `has_run_scales`.
  std::vector<uint8_t> zeros;     ///< [rows, runs].
  std::vector<float> row_scales;  ///< [rows].
};

/// Weights that one launch can multiply, stacked by rows. They have the same code type, scale type
/// and groups, and want the same input.
class Segment {
 public:
  /// Merges neighbouring parts where it can. All have the same number of columns.
  static std::vector<Segment> split(std::span<const Weight> parts);

  int64_t rows() const { return rows_; }
  int64_t columns() const { return parts_.front().columns(); }

  /// False for stand-ins, for which a packer only works out the layout.
  bool has_values() const { return parts_.front().has_values(); }

  /// The code type of a band: 2- and 3-bit integers are widened to 4.
  Code code() const;
  /// The type that holds every run's scale exactly.
  DType scale_type() const { return parts_.front().scheme().scale_type; }
  /// False where each row has one scale, which `Band::row_scales` then carries.
  bool has_run_scales() const;
  /// Whether each aligned run of `count` rows has the same run scales.
  bool rows_share_scales(int64_t count) const;
  /// False where every zero point is `midpoint(code())`.
  bool has_zeros() const;

  const InputFormat& input_format() const { return parts_.front().scheme().input; }
  /// Factors of the inputs, in the weight's column order; may be empty.
  std::span<const float> input_scales() const { return parts_.front().input_scales(); }

  ColumnPlan plan_columns(RunLimits limits) const;

  /// `rows` may pass the last row. Throws if an E4M3 code is NaN, so kernels never meet one.
  void read(Range rows, const ColumnPlan& plan, Band& band) const;
  /// The same without the codes.
  void read_factors(Range rows, const ColumnPlan& plan, Band& band) const;

  /// Each part as a segment of its own.
  std::vector<Segment> parts() const;

 private:
  template <class Visitor>
  void for_each_overlap(Range rows, Visitor visit) const;

  std::vector<Weight> parts_;
  int64_t rows_ = 0;
};

}  // namespace sprat
