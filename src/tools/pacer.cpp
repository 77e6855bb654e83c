#include "tools/pacer.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"

namespace sprat::tools {
namespace {

/// A band and what is made of it stay in a core's cache.
constexpr int64_t kBandBytes = int64_t{1} << 18;
constexpr int64_t kReleaseBytes = int64_t{1} << 25;
constexpr int64_t kRemapBytes = int64_t{1} << 32;

}  // namespace

Pacer::Pacer(std::vector<const Inventory*> models, int64_t total, Progress progress,
             Executor& executor)
    : models_(std::move(models)),
      total_(total),
      progress_(std::move(progress)),
      executor_(executor) {
  if (progress_) progress_(0, total_);
}

void Pacer::advance(int64_t bytes) {
  done_ += bytes;
  if (done_ - released_at_ < kReleaseBytes) return;
  released_at_ = done_;
  const bool remaps = done_ - remapped_at_ >= kRemapBytes;
  if (remaps) remapped_at_ = done_;
  for (const Inventory* model : models_) {
    for (const checkpoint::MappedFile* file : model->mappings) {
      file->release_pages();
      if (remaps) file->release_page_tables();
    }
  }
  if (on_release) on_release();
  if (progress_) progress_(std::min(done_, total_), total_);
}

void Pacer::finish() const {
  if (progress_) progress_(total_, total_);
}

void Pacer::for_each_band(int64_t extent, int64_t step, int64_t bytes,
                          const std::function<void(Range)>& visit) {
  if (extent == 0) return;
  const int64_t unit_bytes = std::max<int64_t>(bytes / extent, 1);
  const int64_t band = round_up(ceil_div(kBandBytes, unit_bytes), step);
  const int64_t round =
      band * round_up(ceil_div(kReleaseBytes, band * unit_bytes), executor_.concurrency());
  for (int64_t first = 0; first < extent; first += round) {
    const int64_t end = std::min(first + round, extent);
    executor_.run(ceil_div(end - first, band), [&](int64_t task) {
      visit({first + task * band, std::min(first + (task + 1) * band, end)});
    });
    advance((end - first) * unit_bytes);
  }
}

Executor& serial_executor() {
  static class Serial final : public Executor {
    int concurrency() const override { return 1; }
    void run(int64_t count, Task task) override {
      for (int64_t index = 0; index < count; ++index) task(index);
    }
  } executor;
  return executor;
}

}  // namespace sprat::tools
