#pragma once

// What the bindings of the packed layers share.

#include <bit>
#include <cstdint>

#include "bindings.h"
#include "sprat/context.h"

namespace sprat::python {

/// Takes memory from `empty`, which returns a torch tensor for a size and a device's number.
inline Allocator allocator_of(nb::handle empty) {
  return [empty](size_t bytes, Device device) {
    const nb::gil_scoped_acquire gil;
    const nb::object tensor = empty(bytes, device.is_cuda() ? device.index : -1);
    return owned_by(std::bit_cast<void*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")())), tensor);
  };
}

inline PackContext pack_context(nb::handle empty, uintptr_t stream) {
  return {.allocator = allocator_of(empty), .stream = std::bit_cast<Stream>(stream)};
}

inline RunContext run_context(uintptr_t stream, uintptr_t workspace, size_t workspace_bytes) {
  return {.workspace = {std::bit_cast<std::byte*>(workspace), workspace_bytes},
          .stream = std::bit_cast<Stream>(stream)};
}

/// A CPU call is over when it returns, so each thread keeps one workspace. A new one for each call
/// would cost an allocation in every decoding step, and page faults at long prompts.
inline std::span<std::byte> host_workspace(size_t bytes) {
  thread_local std::shared_ptr<void> memory;
  thread_local size_t size = 0;
  if (bytes > size) {
    memory = allocate(bytes, Device::cpu());
    size = bytes;
  }
  return {static_cast<std::byte*>(memory.get()), size};
}

/// Calls `forward(context)` and returns 0, unless a GPU's workspace is smaller than `needed`, which
/// it then returns.
template <class Forward>
size_t run_if_room(Device device, size_t needed, RunContext context, Forward forward) {
  if (!device.is_cuda()) context.workspace = host_workspace(needed);
  if (needed > context.workspace.size()) return needed;
  const Unlocked unlocked;
  forward(context);
  return 0;
}

}  // namespace sprat::python
