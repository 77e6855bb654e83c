#include "sprat/device.h"

#include <cstdlib>

#include "core/arithmetic.h"
#include "core/text.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace sprat {

std::shared_ptr<void> allocate(size_t bytes, Device device) {
  if (device.is_cuda()) return cuda::allocate(bytes, device.index);
  void* memory = std::aligned_alloc(kAlignment, round_up(bytes, kAlignment));
  if (memory == nullptr && bytes != 0) fail("out of host memory: needed {} bytes more", bytes);
  return {memory, std::free};
}

bool built_with_cuda() { return cuda::is_built(); }

int cuda_device_count() { return cuda::device_count(); }

std::string kernel_path(Device device) {
  return std::string(device.is_cuda() ? cuda::kernel_path(device.index) : cpu::kernel_path());
}

}  // namespace sprat
