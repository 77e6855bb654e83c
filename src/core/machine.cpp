#include "core/machine.h"

#include <linux/mempolicy.h>
#include <omp.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>
#include <sstream>
#include <string>

#include "core/arithmetic.h"
#include "core/text.h"
#include "sprat/thread_pool.h"

namespace sprat {
namespace machine {
namespace {

namespace fs = std::filesystem;

/// One `cpu_set_t` holds 1,024 cores, and Linux can have 8,192.
using CoreMask = std::array<cpu_set_t, 8>;

/// The quota of one cgroup's folder. Without one, version 2 says "max" and version 1 says -1.
std::optional<double> quota_of(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

std::vector<int> allowed_cores() {
  CoreMask mask{};
  sched_getaffinity(0, sizeof(mask), mask.data());
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> cores(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cores.data());
    for (const int core : cores) CPU_SET_S(core, sizeof(mask), mask.data());
  }
  std::vector<int> cores;
  for (int core = 0; core < int{sizeof(mask)} * 8; ++core) {
    if (CPU_ISSET_S(core, sizeof(mask), mask.data())) cores.push_back(core);
  }
  return cores;
}

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> tightest;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // A line is "id:controllers:path", and version 2 names no controllers.
    std::string id, controllers, path;
    std::istringstream fields(line);
    std::getline(std::getline(std::getline(fields, id, ':'), controllers, ':'), path);
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    // A container may see its own group at the mount point, under a path that does not exist.
    const fs::path mount = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      const std::optional<double> quota = quota_of(mount / group);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      if (group.empty()) break;
    }
  }
  return tightest;
}

int threads_for(std::span<const int> cores) {
  const auto count = static_cast<double>(cores.size());
  // Rounded down: threads that spin past the quota are all stopped until its next period.
  return std::max(1, static_cast<int>(std::min(count, cpu_quota().value_or(count))));
}

bool confine(pthread_t thread, std::span<const int> cores) {
  CoreMask mask{};
  for (const int core : cores) CPU_SET_S(core, sizeof(mask), mask.data());
  return pthread_setaffinity_np(thread, sizeof(mask), mask.data()) == 0;
}

Nodes::Nodes(std::span<const int> cores, const fs::path& root) {
  const std::set<int> distinct(cores.begin(), cores.end());
  cores_.assign(distinct.begin(), distinct.end());
  const fs::path folder = root / "sys/devices/system/node";
  std::error_code absent;
  std::set<int> all;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("node")) all.insert(std::stoi(name.substr(4)));
  }
  if (all.size() < 2 || cores_.empty()) return;

  indices_.resize(cores_.back() + 1);
  for (const int id : all) {
    for (const int core : cores_) {
      if (!fs::is_symlink(folder / text("node{}/cpu{}", id, core), absent)) continue;
      if (ids_.empty() || ids_.back() != id) ids_.push_back(id);
      indices_[core] = static_cast<int>(ids_.size()) - 1;
    }
  }
  if (ids_.size() == 1) ids_.clear();
  std::ranges::sort(cores_, {}, [&](int core) { return std::pair(index_of(core), core); });
}

int Nodes::index_of(int core) const {
  return core >= 0 && core < std::ssize(indices_) ? indices_[core] : 0;
}

int Nodes::current() const { return index_of(sched_getcpu()); }

std::vector<std::vector<int>> Nodes::spread(int threads) const {
  std::vector<std::vector<int>> places;
  for (int thread = 0; thread < threads; ++thread) {
    const int node = index_of(cores_[thread * cores_.size() / threads]);
    std::ranges::copy_if(cores_, std::back_inserter(places.emplace_back()),
                         [&](int core) { return index_of(core) == node; });
  }
  return places;
}

bool should_slice(int64_t nodes, int threads) {
  if (nodes < 2 || threads < nodes) return false;
  int policy = MPOL_DEFAULT;  // A container that refuses to tell refuses to set one too.
  syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL);
  return policy == MPOL_DEFAULT;
}

// A policy for the range would do it too, but each would take one of a process's 65,530 mappings.
void move_to_node(std::span<const std::byte> memory, int node) {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto begin = reinterpret_cast<uintptr_t>(memory.data());
  std::vector<uintptr_t> pages;
  for (uintptr_t at = round_up(begin, page); at < begin + memory.size(); at += page) {
    pages.push_back(at);
  }
  const std::vector<int> nodes(pages.size(), node);
  std::vector<int> results(pages.size());
  syscall(SYS_move_pages, 0, pages.size(), pages.data(), nodes.data(), results.data(),
          MPOL_MF_MOVE);
}

}  // namespace machine

int available_threads() { return machine::threads_for(machine::allowed_cores()); }

}  // namespace sprat
