#include "core/machine.h"

#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>
#include <string>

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

bool confine(pthread_t thread, std::span<const int> cores) {
  CoreMask mask{};
  for (const int core : cores) CPU_SET_S(core, sizeof(mask), mask.data());
  return pthread_setaffinity_np(thread, sizeof(mask), mask.data()) == 0;
}

}  // namespace machine

int available_threads() {
  const auto cores = static_cast<double>(machine::allowed_cores().size());
  // Rounded down: threads that spin past the quota are all stopped until its next period.
  return std::max(1, static_cast<int>(std::min(cores, machine::cpu_quota().value_or(cores))));
}

}  // namespace sprat
