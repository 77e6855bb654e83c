#include "core/machine.h"

#include <gmock/gmock.h>
#include <linux/mempolicy.h>
#include <omp.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <string>
#include <thread>

#include "core/text.h"
#include "sprat/thread_pool.h"

namespace sprat::core_test {
namespace {

/// A pretended root folder that holds the given files.
struct SystemFiles {
  explicit SystemFiles(const std::map<std::string, std::string>& files) {
    for (const auto& [name, text] : files) {
      std::filesystem::create_directories((root / name).parent_path());
      std::ofstream(root / name) << text;
    }
  }
  ~SystemFiles() { std::filesystem::remove_all(root); }

  std::filesystem::path root = testing::TempDir() + "sprat-system-" + std::to_string(getpid());
};

std::optional<double> quota_in(const std::map<std::string, std::string>& files) {
  return machine::cpu_quota(SystemFiles(files).root);
}

TEST(Machine, TakesTheTightestQuotaOfVersion2) {
  EXPECT_EQ(quota_in({{"proc/self/cgroup", "0::/pods/pod:1/app\n"},
                      {"sys/fs/cgroup/pods/cpu.max", "800000 100000\n"},
                      {"sys/fs/cgroup/pods/pod:1/cpu.max", "125000 50000\n"},
                      {"sys/fs/cgroup/pods/pod:1/app/cpu.max", "max 100000\n"}}),
            2.5);
  EXPECT_EQ(quota_in({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "50000 100000\n"}}),
            0.5);
}

TEST(Machine, FindsAContainersQuotaOfVersion1AtTheMountPoint) {
  EXPECT_EQ(quota_in({{"proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/1f\n0::/\n"},
                      {"sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000\n"},
                      {"sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n"},
                      {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n"},
                      {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            3.0);
}

TEST(Machine, FindsNoQuotaWhereThereIsNone) {
  EXPECT_EQ(quota_in({}), std::nullopt);
  EXPECT_EQ(quota_in({{"proc/self/cgroup", "1:cpu:/\n0::/\n"},
                      {"sys/fs/cgroup/cpu.max", "max 100000\n"},
                      {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                      {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            std::nullopt);
}

TEST(Machine, SpreadsThreadsOverTheNodesOfTheirCores) {
  using Cores = std::vector<int>;
  const SystemFiles files(
      std::map<std::string, std::string>{{"sys/devices/system/node/online", "0,2,10\n"}});
  const std::map<int, Cores> cores_of = {{0, {0, 2, 4, 6}}, {2, {8}}, {10, {1, 3}}};
  for (const auto& [node, cores] : cores_of) {
    const auto folder = files.root / text("sys/devices/system/node/node{}", node);
    std::filesystem::create_directory(folder);
    for (const int core : cores)
      std::filesystem::create_symlink("..", folder / text("cpu{}", core));
  }
  const machine::Nodes two(Cores{0, 1, 2, 3, 4, 6}, files.root);
  EXPECT_THAT(two.ids(), testing::ElementsAre(0, 10));
  EXPECT_EQ(two.index_of(3), 1);
  EXPECT_EQ(two.index_of(4), 0);
  EXPECT_EQ(two.index_of(99), 0);
  EXPECT_THAT(two.spread(3), testing::ElementsAre(cores_of.at(0), cores_of.at(0), cores_of.at(10)));

  const machine::Nodes one(Cores{1, 3}, files.root);
  EXPECT_TRUE(one.ids().empty());
  EXPECT_THAT(one.spread(3), testing::Each(cores_of.at(10)));
}

TEST(Machine, SlicesNeedAThreadForEachNode) {
  std::jthread([] {  // A policy is one thread's alone.
    syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0UL);
    EXPECT_TRUE(machine::should_slice(2, 2));
    EXPECT_FALSE(machine::should_slice(2, 1));
    EXPECT_FALSE(machine::should_slice(4, 3));
    EXPECT_FALSE(machine::should_slice(1, 8));
  })
      .join();
}

TEST(Machine, SlicesYieldToAMemoryPolicy) {
  std::jthread([] {
    const uint64_t nodes = ~uint64_t{0};
    for (const int policy : {MPOL_BIND, MPOL_INTERLEAVE}) {
      if (syscall(SYS_set_mempolicy, policy, &nodes, 64UL) != 0) {
        GTEST_SKIP() << "this process may not set a memory policy";
      }
      EXPECT_FALSE(machine::should_slice(2, 8));
    }
  }).join();
}

TEST(Machine, ThreadsFollowTheAffinityMask) {
  if (omp_get_num_places() > 0) GTEST_SKIP() << "OpenMP's places stand in for the mask";
  std::jthread([] {
    const std::vector<int> one{machine::allowed_cores().back()};
    ASSERT_TRUE(machine::confine(pthread_self(), one));
    EXPECT_EQ(machine::allowed_cores(), one);
    EXPECT_EQ(available_threads(), 1);
  }).join();
}

}  // namespace
}  // namespace sprat::core_test
