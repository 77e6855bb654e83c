#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "sprat/activations.h"
#include "sprat/context.h"
#include "sprat/tensor.h"

namespace sprat {

/// A segment and its bias, packed for one device with one `Activations` option: all that a layer
/// knows of a device. The layer has checked every argument, and passes at least one token.
class PackedSegment {
 public:
  virtual ~PackedSegment() = default;

  /// Bytes taken from the allocator.
  virtual size_t nbytes() const = 0;

  /// Enough for any input of up to `tokens` rows.
  virtual size_t workspace_bytes(int64_t tokens) const = 0;
  /// Enough for this input.
  virtual size_t workspace_bytes_for(const ConstMatrixView& x) const {
    return workspace_bytes(x.rows);
  }

  /// The precision that `multiply` uses; never `Auto`.
  virtual Activations activations(int64_t tokens) const = 0;
  /// The kernel that `multiply` runs, for people to read.
  virtual std::string kernel(int64_t tokens, DType dtype) const = 0;

  /// `y` is the segment's columns of the layer's output, so it has any stride and alignment.
  virtual void multiply(const ConstMatrixView& x, const MatrixView& y,
                        const RunContext& context) const = 0;
};

/// Memory from the context's allocator. Throws if that breaks its contract.
std::shared_ptr<void> allocate_packed(const PackContext& context, size_t bytes, Device device);

}  // namespace sprat
