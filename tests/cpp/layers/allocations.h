#pragma once

#include <atomic>
#include <cstdint>

namespace sprat::test {

/// Counts the process's calls of `operator new`.
inline std::atomic<int64_t> allocations = 0;

}  // namespace sprat::test
