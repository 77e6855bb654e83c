#pragma once

// Running layers on each CPU path.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>

#include "sprat/linear.h"
#include "sprat/reference.h"
#include "support/matrices.h"

namespace sprat::test {

/// Sets `SPRAT_ISA` for as long as it lives.
class IsaCap {
 public:
  explicit IsaCap(const std::string& name) {
    if (const char* old = std::getenv(kVariable)) previous_ = old;
    setenv(kVariable, name.c_str(), 1);
  }
  IsaCap(const IsaCap&) = delete;
  IsaCap& operator=(const IsaCap&) = delete;
  ~IsaCap() { previous_ ? setenv(kVariable, previous_->c_str(), 1) : unsetenv(kVariable); }

 private:
  static constexpr const char* kVariable = "SPRAT_ISA";
  std::optional<std::string> previous_;
};

/// A fixture that runs its tests once on each path. Instantiate it with `SPRAT_ON_EACH_PATH`.
class OnEachPath : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (kernel_path(Device::cpu()) != GetParam()) GTEST_SKIP() << "this CPU lacks " << GetParam();
  }

 private:
  IsaCap cap_{GetParam()};
};

#define SPRAT_ON_EACH_PATH(Suite)                                                     \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, ::testing::Values("scalar", "avx2", "avx512"), \
                           [](const auto& path) { return std::string(path.param); })

/// Runs a layer in a poisoned workspace of just the size that it asks for, and expects it to write
/// nothing past that, nor around its output's rows.
inline Matrix run(const Linear& layer, const Matrix& x, Executor& executor = openmp_executor()) {
  constexpr int64_t kGuard = 67;
  const auto is_poison = [](uint8_t byte) { return byte == Matrix::kPoison; };
  const size_t needed = layer.workspace_bytes(x.view());
  EXPECT_LE(needed, layer.workspace_bytes(x.rows));
  const std::shared_ptr<void> memory = allocate(needed + kGuard, Device::cpu());
  std::memset(memory.get(), Matrix::kPoison, needed + kGuard);

  const int64_t outputs = layer.out_features();
  Matrix guarded(x.dtype, x.rows, kGuard + outputs + kGuard);
  MatrixView y = guarded.output();
  y.data = guarded.bytes.data() + guarded.offset(0, kGuard);
  y.columns = outputs;
  layer.forward(
      x.view(), y,
      {.workspace = {static_cast<std::byte*>(memory.get()), needed}, .executor = &executor});

  Matrix result(x.dtype, x.rows, outputs);
  const int64_t row_bytes = outputs * size_of(x.dtype);
  for (int64_t row = 0; row < x.rows; ++row) {
    uint8_t* written = &guarded.bytes[guarded.offset(row, kGuard)];
    std::copy_n(written, row_bytes, &result.bytes[result.offset(row, 0)]);
    std::fill_n(written, row_bytes, Matrix::kPoison);
  }
  EXPECT_TRUE(std::ranges::all_of(guarded.bytes, is_poison)) << "wrote outside the output";
  EXPECT_TRUE(std::ranges::all_of(std::span(static_cast<uint8_t*>(memory.get()) + needed, kGuard),
                                  is_poison))
      << "wrote past the workspace";
  return result;
}

/// The error of a layer of one weight, against the reference with the rounding that it reports.
inline double error_of(const Weight& weight, const Matrix& x, const LinearOptions& options = {}) {
  const Linear layer(weight, options);
  const bool declared =
      layer.launches(x.rows, x.dtype).front().activations == Activations::Declared;
  return relative_error(
      run(layer, x).values(),
      reference::linear(weight, x.view(), declared ? Activations::Declared : Activations::Wide,
                        options.bias));
}

}  // namespace sprat::test
