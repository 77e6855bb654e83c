#include "hybrid/resources.h"

#include <unistd.h>

#include "core/packed_segment.h"
#include "hybrid/exchange.h"

namespace sprat::hybrid {
namespace {

using cuda::check;

size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

}  // namespace

OwnedStream new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return {stream, cudaStreamDestroy};
}

OwnedEvent new_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return {event, cudaEventDestroy};
}

void record(const OwnedEvent& event, Stream stream) {
  check(cudaEventRecord(event.get(), static_cast<cudaStream_t>(stream)), "record an event");
}

void wait_for(const OwnedEvent& event, Stream stream) {
  check(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), event.get()), "wait for an event");
}

void queue_copy(void* to, const void* from, size_t bytes, Stream stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)),
        "copy experts");
}

void finish(Stream stream) {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "copy experts");
}

HostPages::HostPages(size_t bytes, const Allocator& allocator)
    : size_(round_up(bytes, page_bytes())),
      memory_(allocate_packed({.allocator = allocator}, size_ + page_bytes(), Device::cpu())),
      data_(static_cast<std::byte*>(memory_.get())) {
  data_ += -reinterpret_cast<uintptr_t>(data_) % page_bytes();
}

HostPages::~HostPages() {
  if (is_locked_) cudaHostUnregister(data_);
}

cudaError_t HostPages::lock() {
  const cudaError_t status =
      cudaHostRegister(data_, size_, cudaHostRegisterMapped | cudaHostRegisterPortable);
  is_locked_ = status == cudaSuccess;
  cudaGetLastError();
  return status;
}

std::byte* HostPages::on_gpu() const {
  void* address = nullptr;
  check(cudaHostGetDevicePointer(&address, data_, 0), "map host memory");
  return static_cast<std::byte*>(address);
}

Kernels::Kernels()
    : send(Sending::kernel(), 0),
      receive(Receiving::kernel(), 0),
      to_gpu(Conversion::kernel(Direction::ToGpu), 0),
      to_cpu(Conversion::kernel(Direction::ToCpu), 0) {}

void Kernels::convert(Direction direction, const Conversion& job, int experts,
                      Stream stream) const {
  const dim3 grid(ceil_div(job.chunks, Conversion::kBlockChunks), job.panels, experts);
  (direction == Direction::ToGpu ? to_gpu : to_cpu)
      .launch({.grid = grid, .block = {cuda::kPanelRows, Conversion::kBlockChunks}}, stream, job);
}

}  // namespace sprat::hybrid
