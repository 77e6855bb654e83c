#include "core/packed_segment.h"

#include "core/text.h"

namespace sprat {

std::shared_ptr<void> allocate_packed(const PackContext& context, size_t bytes, Device device) {
  std::shared_ptr<void> memory = context.allocator(bytes, device);
  if (!memory || reinterpret_cast<uintptr_t>(memory.get()) % kAlignment != 0) {
    fail("the allocator returned null or misaligned memory, needed {} bytes aligned to {}", bytes,
         kAlignment);
  }
  return memory;
}

}  // namespace sprat
