#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace sprat {

/// Where memory lives and kernels run.
struct Device {
  enum class Kind : uint8_t { Cpu, Cuda };

  Kind kind = Kind::Cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::Cuda, index}; }

  constexpr bool is_cuda() const { return kind == Kind::Cuda; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// "cpu" or "cuda:0".
std::string to_string(Device device);

/// A `cudaStream_t`; null is the default stream.
using Stream = void*;

/// Alignment of packed weights and workspaces, in bytes.
inline constexpr size_t kAlignment = 64;

/// Returns `bytes` of uninitialized memory on `device`, aligned to `kAlignment`. The memory is
/// released with the last copy of the pointer.
using Allocator = std::function<std::shared_ptr<void>(size_t bytes, Device device)>;

/// The default allocator: aligned host memory, or `cudaMalloc`.
std::shared_ptr<void> allocate(size_t bytes, Device device);

/// Whether this build has CUDA kernels.
bool built_with_cuda();

/// The number of visible GPUs: 0 without a GPU, a driver or CUDA kernels.
int cuda_device_count();

/// The kernels that layers built now on `device` use: a value of `SPRAT_ISA`, such as "avx512" or
/// "amx", on the CPU, and "hopper" or "portable" on a GPU. Throws if sprat cannot run there.
std::string kernel_path(Device device);

}  // namespace sprat
