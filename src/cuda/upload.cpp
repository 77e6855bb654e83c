#include "cuda/upload.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "cuda/runtime.h"

namespace sprat::cuda {
namespace {

/// Has dozens of panels for each thread, and is copied in under a millisecond.
constexpr size_t kBatchBytes = 32 << 20;

/// The current GPU's pinned buffer, for as long as this lives. Pinning takes longer than packing a
/// layer, so the process keeps it.
class Staging {
 public:
  explicit Staging(size_t bytes) : kept_(of_current_gpu()), lock_(kept_.mutex) {
    if (bytes <= kept_.buffer.size()) return;
    cudaFreeHost(std::exchange(kept_.buffer, {}).data());
    void* data = nullptr;
    check(cudaMallocHost(&data, bytes), "pin memory to upload weights");
    kept_.buffer = {static_cast<std::byte*>(data), bytes};
  }

  std::span<std::byte> buffer() const { return kept_.buffer; }

 private:
  struct Kept {
    std::mutex mutex;
    std::span<std::byte> buffer;
  };

  static Kept& of_current_gpu() {
    static std::mutex mutex;
    static std::map<int, Kept> of_gpu;
    int device = 0;
    check(cudaGetDevice(&device), "select the GPU");
    const std::scoped_lock lock(mutex);
    return of_gpu[device];
  }

  Kept& kept_;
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

/// Fills one half of the buffer while the other is copied.
class Batch {
 public:
  Batch(std::span<const Upload> uploads, std::span<std::byte> buffer, const PackContext& context)
      : uploads_(uploads),
        buffer_(buffer.first(buffer.size() / 2)),
        other_buffer_(buffer.subspan(buffer_.size())),
        context_(context),
        scratch_(context.executor->concurrency()),
        is_inexact_(uploads.size()) {}
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  /// After an error, a copy may still be on its way.
  ~Batch() { cudaStreamSynchronize(stream()); }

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
    wait();
    for (const Stretch& stretch : stretches_) {
      const auto [packer, image] = uploads_[stretch.upload];
      const PackedShape& shape = packer->shape();
      copy(image + stretch.first_panel * shape.panel_bytes(), stretch.tiles,
           stretch.panels * shape.panel_bytes());
      copy(image + shape.row_terms_offset + stretch.first_panel * kPanelTermsBytes,
           stretch.row_terms, stretch.panels * kPanelTermsBytes);
      if (stretch.first_panel != 0 || shape.bytes == shape.inputs_offset()) continue;
      copy(image + shape.inputs_offset(), sections_.emplace_back(packer->input_sections()).data(),
           shape.bytes - shape.inputs_offset());
    }
    stretches_.clear();
    std::swap(buffer_, other_buffer_);
    free_ = buffer_;
  }

  /// For all that was sent.
  void wait() {
    check(cudaStreamSynchronize(stream()), "upload a weight");
    sections_.clear();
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
  std::span<std::byte> buffer_;
  std::span<std::byte> other_buffer_;
  const PackContext& context_;
  std::vector<Packer::Scratch> scratch_;
  std::vector<std::atomic<bool>> is_inexact_;
  std::vector<Stretch> stretches_;
  std::vector<std::vector<std::byte>> sections_;  ///< Kept until they have been copied.
  std::span<std::byte> free_ = buffer_;
};

}  // namespace

std::vector<size_t> upload(std::span<const Upload> uploads, const PackContext& context) {
  size_t bytes = kBatchBytes;
  for (const Upload& upload : uploads)
    bytes = std::max(bytes, staged_bytes(upload.packer->shape()));
  const Staging staging(2 * bytes);
  Batch batch(uploads, staging.buffer(), context);
  for (size_t index = 0; index < uploads.size(); ++index) batch.add(index);
  batch.send();
  batch.wait();  // Kernels read weights before they wait for earlier work.
  std::vector<size_t> inexact;
  for (size_t index = 0; index < uploads.size(); ++index) {
    if (batch.is_inexact(index)) inexact.push_back(index);
  }
  return inexact;
}

}  // namespace sprat::cuda
