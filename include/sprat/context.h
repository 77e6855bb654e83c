#pragma once

#include <cstddef>
#include <span>

#include "sprat/device.h"
#include "sprat/executor.h"

namespace sprat {

/// What building a layer may use.
struct PackContext {
  Allocator allocator = allocate;           ///< Supplies the packed weights' memory.
  Executor* executor = &openmp_executor();  ///< Packing runs on the CPU for every device.
  Stream stream = nullptr;                  ///< Carries uploads; it is idle again on return.
};

/// What one call of a layer may use.
struct RunContext {
  /// Uninitialized memory on the layer's device, aligned to `kAlignment`.
  std::span<std::byte> workspace{};
  Stream stream = nullptr;                  ///< For GPU layers.
  Executor* executor = &openmp_executor();  ///< For CPU layers.
};

}  // namespace sprat
