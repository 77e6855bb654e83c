#pragma once

#include <cstdint>
#include <functional>

namespace sprat {

/// Told the work done so far and its total, on the calling thread. It may throw to stop the work.
using Progress = std::function<void(int64_t done, int64_t total)>;

}  // namespace sprat
