#pragma once

#include <pthread.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

/// What Linux says about the processors and memory that this process may use.
namespace sprat::machine {

/// The cores of the calling thread's affinity mask, in order. Where OpenMP has bound the thread to
/// one of its places, they are those of all places.
std::vector<int> allowed_cores();

/// The tightest CPU quota of this process's cgroup (version 1 or 2) and its ancestors, in CPUs.
/// `root` holds `proc` and `sys`.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

/// How many threads can be kept busy on `cores` within the quota; at least one.
int threads_for(std::span<const int> cores);

/// Keeps a thread on `cores`. Returns false if it may run on none of them.
bool confine(pthread_t thread, std::span<const int> cores);

/// The memory nodes that some cores belong to.
class Nodes {
 public:
  explicit Nodes(std::span<const int> cores, const std::filesystem::path& root = "/");

  /// In order; empty unless there are several.
  std::span<const int> ids() const { return ids_; }
  /// An index into `ids`; 0 for any other core.
  int index_of(int core) const;
  /// That of the core that runs the calling thread.
  int current() const;

  /// The cores for each of `threads` threads: all those of one node, and each node in proportion to
  /// how many it has.
  std::vector<std::vector<int>> spread(int threads) const;

 private:
  std::vector<int> cores_;  ///< By node.
  std::vector<int> ids_;
  std::vector<int> indices_;  ///< By core.
};

/// Whether to give each of `nodes` a slice of the weights that `threads` pack. A memory policy of
/// the calling thread, such as numactl sets, comes first, and each node needs a thread.
bool should_slice(int64_t nodes, int threads);

/// Moves the pages that start in `memory` to a node. Where that is refused, they stay.
void move_to_node(std::span<const std::byte> memory, int node);

}  // namespace sprat::machine
