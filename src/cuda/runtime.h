#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string_view>

#include "sprat/device.h"

namespace sprat::cuda {

/// Throws unless `status` is success. `action` completes "CUDA could not ...".
void check(cudaError_t status, std::string_view action);

/// A function of the driver, found through the runtime so that sprat loads without one.
void* driver_function(const char* name);

#define SPRAT_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&(name))>(driver_function(#name))

/// Makes a device current on this thread, and then restores the thread's context. Selecting the
/// previous device instead would create a context on GPU 0 for a thread that had none.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUcontext previous_ = nullptr;
};

/// A kernel that has been loaded on the current device, so that no launch has to compile it.
class LoadedKernel {
 public:
  struct Shape {
    dim3 grid;
    dim3 block;
    int shared_bytes = 0;
    unsigned cluster_blocks = 1;  ///< Along y.
  };

  /// On sm_90 and later, the kernel must call `wait_for_previous_kernel` in every block.
  LoadedKernel(const void* function, int most_shared_bytes);

  int registers() const { return registers_; }
  /// In a block.
  int most_threads() const { return most_threads_; }

  /// How many clusters of that shape the device runs at once.
  int resident_clusters(const Shape& shape) const;

  template <class... Arguments>
  void launch(const Shape& shape, Stream stream, const Arguments&... arguments) const {
    const void* pointers[] = {&arguments...};
    launch_with(shape, stream, pointers);
  }

 private:
  void launch_with(const Shape& shape, Stream stream, const void** arguments) const;

  const void* function_;
  int registers_ = 0;
  int most_threads_ = 0;
  bool starts_early_ = false;  ///< Compiled with the wait, so dependent launch is safe.
};

}  // namespace sprat::cuda
