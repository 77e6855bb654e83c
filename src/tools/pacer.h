#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "sprat/executor.h"
#include "sprat/progress.h"
#include "tools/inventory.h"

namespace sprat::tools {

/// A step for bands of a matrix, at which transposed codes are read fastest.
inline constexpr int64_t kLeastBandRows = 32;

/// Counts the stored bytes that a tool has read. Every few megabytes it reports progress and takes
/// the files' pages out of memory, so that a model of any size needs the same.
class Pacer {
 public:
  Pacer(std::vector<const Inventory*> models, int64_t total, Progress progress, Executor& executor);

  void advance(int64_t bytes);
  void finish() const;

  /// Cuts [0, extent), which stands for `bytes`, into bands that start at multiples of `step`, and
  /// visits them on the executor's threads.
  void for_each_band(int64_t extent, int64_t step, int64_t bytes,
                     const std::function<void(Range)>& visit);

  /// Called each time that pages are released.
  std::function<void()> on_release;

 private:
  std::vector<const Inventory*> models_;
  int64_t total_;
  Progress progress_;
  Executor& executor_;
  int64_t done_ = 0;
  int64_t released_at_ = 0;
  int64_t remapped_at_ = 0;
};

/// Runs tasks in order on the calling thread, for work inside a band.
Executor& serial_executor();

}  // namespace sprat::tools
