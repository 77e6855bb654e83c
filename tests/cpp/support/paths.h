#pragma once

// Running a test on each set of kernels.

#include <gtest/gtest.h>

#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "sprat/device.h"
#include "support/amx_model.h"

namespace sprat::test {

/// Sets an environment variable for as long as it lives.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) previous_ = old;
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { previous_ ? setenv(name_, previous_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

struct IsaCap : ScopedVariable {
  explicit IsaCap(const std::string& name) : ScopedVariable("SPRAT_ISA", name) {}
};

inline std::vector<std::string> cpu_paths() {
#ifdef __aarch64__
  return {"scalar", "neon", "neon_dot", "neon_i8mm"};
#else
  return {"scalar", "avx2", "avx_vnni", "avx512", "amx"};
#endif
}

/// None without a GPU, so that tests which cannot run are not counted.
inline std::vector<std::string> gpu_paths() {
  if (cuda_device_count() == 0) return {};
  if (kernel_path(Device::cuda()) == "portable") return {"portable"};
  return {"hopper", "portable"};
}

inline std::vector<std::string> all_paths() {
  std::vector<std::string> paths = cpu_paths();
  for (const std::string& path : gpu_paths()) paths.push_back(path);
  return paths;
}

/// A fixture that runs its tests once on each path. Instantiate it with `SPRAT_ON_PATHS`.
class OnEachPath : public ::testing::TestWithParam<std::string> {
 public:
  /// Of the test that is running.
  static Device device() {
    return GetParam() == "hopper" || GetParam() == "portable" ? Device::cuda() : Device::cpu();
  }

 protected:
  void SetUp() override {
    if (kernel_path(device()) != GetParam()) GTEST_SKIP() << "this CPU lacks " << GetParam();
  }

 private:
  IsaCap cap_{device().is_cuda() ? "" : GetParam()};
  AmxWhereMissing amx_{GetParam() == "amx"};
  ScopedVariable gpu_kernels_{"SPRAT_CUDA_KERNELS", GetParam() == "portable" ? "portable" : ""};
};

#define SPRAT_ON_PATHS(Suite, paths)                            \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite);         \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(paths), \
                           [](const auto& path) { return path.param; })

}  // namespace sprat::test
