#pragma once

#include <pthread.h>

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

/// What Linux says about the processors that this process may use.
namespace sprat::machine {

/// The cores of the calling thread's affinity mask, in order. Where OpenMP has bound the thread to
/// one of its places, they are those of all places.
std::vector<int> allowed_cores();

/// The tightest CPU quota of this process's cgroup (version 1 or 2) and its ancestors, in CPUs.
/// `root` holds `proc` and `sys`.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

/// Keeps a thread on `cores`. Returns false if it may run on none of them.
bool confine(pthread_t thread, std::span<const int> cores);

}  // namespace sprat::machine
