#pragma once

namespace sprat {

/// Keeps `openmp_executor` off OpenMP, whose threads a fork has left behind. Forks after sprat is
/// loaded do that by themselves, so this is for a host that knows of an earlier one.
void note_fork();

}  // namespace sprat
