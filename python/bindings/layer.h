#pragma once

// What the bindings of the packed layers share.

#include <bit>
#include <cstdint>

#include "bindings.h"
#include "sprat/context.h"

namespace sprat::python {

/// Takes memory from `empty`, which returns a torch tensor of that many bytes.
inline PackContext pack_context(nb::handle empty, uintptr_t stream) {
  const auto allocator = [empty](size_t bytes, Device /*device*/) {
    const nb::gil_scoped_acquire gil;
    const nb::object tensor = empty(bytes);
    return owned_by(std::bit_cast<void*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")())), tensor);
  };
  return {.allocator = allocator, .stream = std::bit_cast<Stream>(stream)};
}

inline RunContext run_context(uintptr_t stream, uintptr_t workspace, size_t workspace_bytes) {
  return {.workspace = {std::bit_cast<std::byte*>(workspace), workspace_bytes},
          .stream = std::bit_cast<Stream>(stream)};
}

}  // namespace sprat::python
