#include "cuda/gpu.h"

#include <algorithm>
#include <cstdlib>

#include "core/text.h"
#include "cuda/backend.h"
#include "cuda/runtime.h"

namespace sprat::cuda {
namespace {

/// The share of a memory bus's rated bandwidth that a stream of reads gets.
constexpr double kBusEfficiency = 0.92;
/// Keeps estimates finite on a GPU that reports no memory clock.
constexpr double kSlowestBytesPerMicrosecond = 50e3;

bool is_portable_requested() {
  const char* value = std::getenv("SPRAT_CUDA_KERNELS");  // NOLINT(concurrency-mt-unsafe)
  if (value == nullptr || *value == '\0') return false;
  if (std::string_view(value) != "portable") {
    fail("SPRAT_CUDA_KERNELS is '{}'; set it to 'portable' or leave it unset", value);
  }
  return true;
}

}  // namespace

Gpu Gpu::open(int index) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "find a GPU");
  if (index < 0 || index >= count) fail("cannot use cuda:{}: {} GPUs are visible", index, count);
  const auto attribute = [index](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, index), "query the GPU");
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  if (major < 8) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "query the GPU");
    fail("cannot use cuda:{}: the {} has compute capability {}.{}, needed 8.0 (Ampere) or later",
         index, std::string_view(properties.name), major, properties.minor);
  }
  // Clock attributes are slow to read, and most processes use one GPU.
  thread_local Gpu last;
  if (last.multiprocessors == 0 || last.index != index) {
    const double transfers_per_microsecond = 2e-3 * attribute(cudaDevAttrMemoryClockRate);
    last = {
        .index = index,
        .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
        .shared_bytes_per_multiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .threads_per_multiprocessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
        .l2_bytes = attribute(cudaDevAttrL2CacheSize),
        .bytes_per_microsecond = std::max(kSlowestBytesPerMicrosecond,
                                          kBusEfficiency * transfers_per_microsecond *
                                              attribute(cudaDevAttrGlobalMemoryBusWidth) / 8)};
  }
  last.uses_wgmma = !is_portable_requested() && major == 9;
  return last;
}

bool is_built() { return true; }

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

std::string_view kernel_path(int device) {
  return Gpu::open(device).uses_wgmma ? "hopper" : "portable";
}

std::shared_ptr<void> allocate(size_t bytes, int device) {
  const DeviceGuard guard(device);
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), text("allocate {} bytes on cuda:{}", bytes, device));
  const auto release = [device](void* pointer) {
    try {
      const DeviceGuard owner(device);
      cudaFree(pointer);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // The driver has shut down, and freed it.
    }
  };
  return {memory, release};
}

void copy(void* target, const void* source, size_t bytes, int device) {
  const DeviceGuard guard(device);
  check(cudaMemcpy(target, source, bytes, cudaMemcpyDefault), "copy between the host and the GPU");
}

}  // namespace sprat::cuda
