#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "sprat/executor.h"
#include "sprat/scheme.h"
#include "sprat/tensor.h"

namespace sprat {

/// A stored matrix of codes, in whatever order its producer packed them.
class CodeSource {
 public:
  virtual ~CodeSource() = default;

  /// Unpacks a tile, row by row, at `unpacked_bytes` per code. Rows of `out` are `out_stride`
  /// bytes apart. Safe to call from several threads.
  virtual void read(Range rows, Range columns, uint8_t* out, int64_t out_stride) const = 0;

  /// False for a stand-in. A layer built on one packs nothing: it tells its size and kernels, and
  /// must not be run.
  virtual bool has_values() const { return true; }
};

/// Where scales lie in a tensor: the one for a block of rows and a group of columns is element
/// `offset + block * block_stride + group * group_stride`.
struct ScaleGrid {
  Tensor tensor;
  int64_t offset = 0;
  int64_t block_stride = 0;
  int64_t group_stride = 0;
};

/// Everything that describes a stored weight:
///
///     W[n,k] = (value(code[n,k]) - zero[n, group(k)]) * scale[n, group(k)] * row_scale[n]
struct StoredWeight {
  std::string name;  ///< The module, for error messages.
  int64_t rows = 0;
  int64_t columns = 0;
  /// `scale_type`, `zero_points` and `act_order` are derived from the fields below.
  Scheme scheme;
  std::shared_ptr<const CodeSource> codes;  ///< [rows, columns].
  ScaleGrid scales;                         ///< Unused for plain codes.
  std::shared_ptr<const CodeSource> zeros;  ///< [rows, groups]; null means `midpoint(code)`.
  std::vector<int32_t> column_groups;       ///< group(k); empty means k / group_size.
  std::vector<float> row_scales;            ///< None, one for all rows, or one per row.
  std::vector<float> input_scales;          ///< None, or a factor for each input.
  int64_t nbytes = 0;                       ///< Size of the tensors behind all of the above.
};

/// An immutable view of a weight matrix [rows, columns] = [outputs, inputs]. Copies and slices
/// share the stored tensors, and nothing is unpacked until it is read.
class Weight {
 public:
  /// Checks scales, zero points and groups, without reading the codes.
  explicit Weight(StoredWeight stored);

  /// An unquantized weight, from a matrix of fp32, fp16 or bf16.
  static Weight plain(Tensor matrix);

  const std::string& name() const { return stored_->name; }
  const Scheme& scheme() const { return stored_->scheme; }
  int64_t rows() const { return rows_.size(); }
  int64_t columns() const { return columns_.size(); }

  /// As `CodeSource::has_values`.
  bool has_values() const { return stored_->codes->has_values(); }

  /// Stored bytes; a slice counts its share.
  int64_t nbytes() const;

  /// Any non-empty range of rows and of columns. A cut may pass through a group.
  Weight slice(Range rows, Range columns) const;

  /// These rows, in this order. Their scales are copied, and their codes are not.
  Weight select_rows(std::span<const int32_t> rows) const;

  /// The columns sorted by group; those of one group keep their order. Only act-order moves any.
  std::vector<int32_t> group_order() const;
  /// The weight whose column k is this one's column `group_order()[k]`.
  Weight in_group_order() const;

  /// Writes the formula's values, row-major, without `input_scales`.
  void dequantize(std::span<float> out, Executor& executor = openmp_executor()) const;
  std::vector<float> dequantize() const;

  /// What multiplies each input before the product; empty if nothing does.
  std::span<const float> input_scales() const;

  // The terms of the formula. Rows and columns count from this view's corner; groups keep the
  // numbers that they have in the whole weight.

  /// The group of each column.
  std::vector<int32_t> column_groups() const;
  /// The smallest range that holds every column's group.
  Range groups() const;
  /// Whether each aligned run of `count` rows lies within one block of scales.
  bool rows_share_scales(int64_t count) const {
    return scheme().block_rows % count == 0 && rows_.begin % count == 0;
  }
  /// As `CodeSource::read`.
  void read_codes(Range rows, Range columns, uint8_t* out, int64_t out_stride) const;
  /// Fills [rows, groups], exactly. Plain codes have scales of 1.
  void read_scales(Range rows, Range groups, float* out) const;
  /// Fills [rows, groups].
  void read_zeros(Range rows, Range groups, uint8_t* out) const;
  float row_scale(int64_t row) const;

 private:
  std::shared_ptr<const StoredWeight> stored_;
  Range rows_;
  Range columns_;
};

}  // namespace sprat
