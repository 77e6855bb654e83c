#pragma once

#include <cstddef>
#include <vector>

#include "cpu/pack.h"
#include "cuda/pack.h"
#include "hybrid/conversion.h"
#include "sprat/expert.h"

namespace sprat::hybrid {

/// An expert's extents on both devices. Experts that share them can take each other's places.
struct ExpertFormat {
  std::vector<cuda::PackedShape> shapes;  ///< In the order of `cuda::image_source`.
  std::vector<cpu::Layout> layouts;       ///< In the order of `cpu::unpacked_weights`.

  /// Of the CPU's weights, which lie end to end.
  size_t slot_bytes() const;
  size_t image_bytes() const;
  size_t outline_bytes() const;

  /// But for its arrays.
  Conversion conversion(int image) const;

  friend bool operator==(const ExpertFormat&, const ExpertFormat&) = default;
};

/// What a layer keeps of an expert wherever its weights are: about a thousandth of their size.
struct ExpertRecord {
  /// It reads the expert's scales, and on one thread.
  ExpertRecord(const Expert& expert, bool is_interleaved);

  /// For the CPU's packer. They point into this record.
  std::vector<cpu::UnpackedWeight> unpacked_weights(const Expert& expert) const;

  ExpertFormat format;
  std::vector<ColumnPlan> plans;           ///< Of each image.
  std::vector<cpu::PackedWeight> weights;  ///< Without their memory.
  std::vector<std::byte> outline;          ///< As `Conversion` reads it.
};

}  // namespace sprat::hybrid
