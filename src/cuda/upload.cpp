#include "cuda/upload.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "cuda/runtime.h"

namespace sprat::cuda {
namespace {

/// Has dozens of panels for each thread, and is copied in under a millisecond.
constexpr size_t kStagingBytes = 32 << 20;

/// Pinning takes longer than packing a layer, so the process keeps one buffer.
class Staging {
 public:
  explicit Staging(size_t bytes) : lock_(mutex_) {
    if (bytes <= buffer_.size()) return;
    cudaFreeHost(std::exchange(buffer_, {}).data());
    void* data = nullptr;
    check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable), "pin memory to upload weights");
    buffer_ = {static_cast<std::byte*>(data), bytes};
  }

  static std::span<std::byte> buffer() { return buffer_; }

 private:
  static inline std::mutex mutex_;
  static inline std::span<std::byte> buffer_;
  std::scoped_lock<std::mutex> lock_;
};

/// Some panels of one image, and where their tiles and then their row terms are staged.
struct Stretch {
  size_t upload;
  int first_panel;
  int panels;
  std::byte* tiles;
  std::byte* row_terms;
};

size_t staged_bytes(const PackedShape& shape) { return shape.panel_bytes() + kPanelTermsBytes; }

/// What one filling of the buffer holds.
class Batch {
 public:
  Batch(std::span<const Upload> uploads, const PackContext& context)
      : uploads_(uploads),
        context_(context),
        scratch_(context.executor->concurrency()),
        is_inexact_(uploads.size()) {}

  /// Sends the batch whenever it is full.
  void add(size_t upload) {
    const PackedShape& shape = uploads_[upload].packer->shape();
    for (int panel = 0; panel < shape.panels;) {
      if (free_.size() < staged_bytes(shape)) send();
      const auto panels = static_cast<int>(
          std::min<size_t>(shape.panels - panel, free_.size() / staged_bytes(shape)));
      stretches_.push_back(
          {upload, panel, panels, free_.data(), free_.data() + panels * shape.panel_bytes()});
      free_ = free_.subspan(panels * staged_bytes(shape));
      panel += panels;
    }
  }

  void send() {
    pack();
    for (const Stretch& stretch : stretches_) {
      const auto [packer, image] = uploads_[stretch.upload];
      const PackedShape& shape = packer->shape();
      copy(image + stretch.first_panel * shape.panel_bytes(), stretch.tiles,
           stretch.panels * shape.panel_bytes());
      copy(image + shape.row_terms_offset + stretch.first_panel * kPanelTermsBytes,
           stretch.row_terms, stretch.panels * kPanelTermsBytes);
      if (stretch.first_panel != 0 || shape.bytes == shape.inputs_offset()) continue;
      // A copy from pageable memory has read its source when it returns.
      copy(image + shape.inputs_offset(), packer->input_sections().data(),
           shape.bytes - shape.inputs_offset());
    }
    // Kernels read weights before they wait for earlier work, so none may still be writing them.
    check(cudaStreamSynchronize(stream()), "upload a weight");
    stretches_.clear();
    free_ = Staging::buffer();
  }

  bool is_inexact(size_t upload) const { return is_inexact_[upload]; }

 private:
  cudaStream_t stream() const { return static_cast<cudaStream_t>(context_.stream); }

  void copy(std::byte* to, const std::byte* from, size_t bytes) const {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream()), "upload a weight");
  }

  void pack() {
    std::vector<std::pair<const Stretch*, int>> panels;
    for (const Stretch& stretch : stretches_) {
      for (int panel = 0; panel < stretch.panels; ++panel) panels.emplace_back(&stretch, panel);
    }
    std::atomic<size_t> next = 0;
    context_.executor->run(std::ssize(scratch_), [&](int64_t worker) {
      for (size_t index = next++; index < panels.size(); index = next++) {
        const auto [stretch, panel] = panels[index];
        const Packer& packer = *uploads_[stretch->upload].packer;
        if (!packer.pack_panel(stretch->first_panel + panel,
                               stretch->tiles + panel * packer.shape().panel_bytes(),
                               stretch->row_terms + panel * kPanelTermsBytes, scratch_[worker])) {
          is_inexact_[stretch->upload] = true;
        }
      }
    });
  }

  std::span<const Upload> uploads_;
  const PackContext& context_;
  std::vector<Packer::Scratch> scratch_;
  std::vector<std::atomic<bool>> is_inexact_;
  std::vector<Stretch> stretches_;
  std::span<std::byte> free_ = Staging::buffer();
};

}  // namespace

std::vector<size_t> upload(std::span<const Upload> uploads, const PackContext& context) {
  size_t bytes = kStagingBytes;
  for (const Upload& upload : uploads)
    bytes = std::max(bytes, staged_bytes(upload.packer->shape()));
  const Staging staging(bytes);
  Batch batch(uploads, context);
  for (size_t index = 0; index < uploads.size(); ++index) batch.add(index);
  batch.send();
  std::vector<size_t> inexact;
  for (size_t index = 0; index < uploads.size(); ++index) {
    if (batch.is_inexact(index)) inexact.push_back(index);
  }
  return inexact;
}

}  // namespace sprat::cuda
