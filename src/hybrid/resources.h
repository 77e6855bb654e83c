#pragma once

// The CUDA objects that a hybrid layer owns. Their GPU is current when they are made.

#include <cstddef>
#include <memory>

#include "cuda/runtime.h"
#include "hybrid/conversion.h"
#include "sprat/context.h"

namespace sprat::hybrid {

using OwnedStream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;
using OwnedEvent = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

OwnedStream new_stream();
OwnedEvent new_event();

void record(const OwnedEvent& event, Stream stream);
void wait_for(const OwnedEvent& event, Stream stream);
void queue_copy(void* to, const void* from, size_t bytes, Stream stream);
void finish(Stream stream);

/// Host memory on pages of its own, so that it can be locked for a GPU to reach. It is sprat's and
/// not the driver's, and so stays readable while the driver shuts down.
class HostPages {
 public:
  HostPages(size_t bytes, const Allocator& allocator);
  HostPages(const HostPages&) = delete;
  HostPages& operator=(const HostPages&) = delete;
  ~HostPages();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

  /// Some systems limit how much can be locked.
  cudaError_t lock();
  /// Once it is locked.
  std::byte* on_gpu() const;

 private:
  size_t size_;
  std::shared_ptr<void> memory_;
  std::byte* data_;
  bool is_locked_ = false;
};

/// The kernels of hybrid layers, loaded on the current GPU.
struct Kernels {
  Kernels();

  void convert(Direction direction, const Conversion& job, int experts, Stream stream) const;

  cuda::LoadedKernel send;
  cuda::LoadedKernel receive;
  cuda::LoadedKernel to_gpu;
  cuda::LoadedKernel to_cpu;
};

}  // namespace sprat::hybrid
