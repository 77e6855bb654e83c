// Which kernels and which precision a layer gets.

#include <gtest/gtest.h>

#include <csignal>

#include "core/expect_error.h"
#include "cpu/product.h"
#include "sprat/limits.h"
#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

std::string path_under(const std::string& cap) {
  const IsaCap scope(cap);
  return kernel_path(Device::cpu());
}

TEST(Dispatch, TheVariableCapsThePath) {
  EXPECT_EQ(path_under("scalar"), "scalar");
#ifdef __aarch64__
  EXPECT_EQ(path_under("neon"), "neon");
#else
  EXPECT_EQ(path_under("neon_i8mm"), "scalar");
#endif
  EXPECT_THAT(path_under("avx2"), ::testing::AnyOf("avx2", path_under("neon_i8mm")));
  EXPECT_THAT(path_under("avx_vnni"), ::testing::AnyOf("avx_vnni", path_under("avx2")));
  EXPECT_THAT(path_under("avx512"), ::testing::AnyOf("avx512", path_under("avx_vnni")));
  EXPECT_THAT(path_under("amx"), ::testing::AnyOf("amx", path_under("avx512")));
  EXPECT_EQ(path_under(""), path_under("amx"));
  EXPECT_ERROR(path_under("sse9"), "SPRAT_ISA is 'sse9', needed scalar, avx2");
}

TEST(Dispatch, ALayerKeepsThePathThatItWasPackedFor) {
  Dice dice(1);
  const Linear layer = [&] {
    const IsaCap cap("scalar");
    return Linear(random_weight(dice, schemes::kInt4, 8, 8));
  }();
  EXPECT_EQ(layer.launches(1).front().kernel, "scalar int4 x int16");
}

using Modes = OnEachPath;
SPRAT_ON_PATHS(Modes, cpu_paths());

TEST_P(Modes, DependOnlyOnTheSchemeAndTheTokenCount) {
  using enum Activations;
  Dice dice(2);
  const auto chosen = [&](const Scheme& scheme, Activations mode, int64_t tokens) {
    const Linear layer(random_weight(dice, scheme, 8, 256), {.activations = mode});
    return layer.launches(tokens).front().activations;
  };
  for (const Scheme& scheme : schemes::kAll) {
    SCOPED_TRACE(to_string(scheme));
    const bool is_float = scheme.code == Code::E4M3 || is_plain(scheme.code);
    EXPECT_EQ(chosen(scheme, Wide, 100), Wide);
    EXPECT_EQ(chosen(scheme, Declared, 1), scheme.input.is_quantized() ? Declared : Wide);
    EXPECT_EQ(chosen(scheme, Int8, 1), is_float ? Wide : Int8);
    EXPECT_EQ(chosen(scheme, Auto, 4), Wide);
    EXPECT_EQ(chosen(scheme, Auto, 5), scheme == schemes::kW8a8 ? Declared : Wide);
  }
}

#ifdef SPRAT_X86_KERNELS
/// Linux refuses AMX while a signal stack is too small for it. It answers once for a process.
TEST(DispatchDeathTest, RefusedAmxFallsBack) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run_refused = [] {
    static std::array<std::byte, 8192> memory;
    const stack_t stack{.ss_sp = memory.data(), .ss_flags = 0, .ss_size = memory.size()};
    if (sigaltstack(&stack, nullptr) != 0) std::exit(2);
    const IsaCap cap("amx");
    Dice dice(4);
    const Weight weight = random_weight(dice, schemes::kInt4, 64, 256);
    const Matrix x = random_input(dice, DType::BF16, 64, 256);
    const Linear layer(weight);
    const bool is_right = relative_error(run(layer, x).values(),
                                         reference::linear(weight, x.view())) < kProductTolerance;
    std::exit(is_right && path_under("amx") == path_under("avx512") ? 0 : 1);
  };
  EXPECT_EXIT(run_refused(), ::testing::ExitedWithCode(0), "");
}

TEST(Dispatch, ManyTokensTakeTheMatrixUnit) {
  const IsaCap cap("amx");
  const AmxWhereMissing amx(true);
  if (kernel_path(Device::cpu()) != "amx") GTEST_SKIP() << "this CPU cannot even model AMX";
  Dice dice(5);
  for (const Scheme& scheme : schemes::kAll) {
    const Linear layer(random_weight(dice, scheme, 8, 256));
    const auto uses_matrices = [&](int64_t tokens) {
      return layer.launches(tokens).front().kernel.ends_with("matrices");
    };
    EXPECT_FALSE(uses_matrices(1)) << to_string(scheme);
    EXPECT_EQ(uses_matrices(32), scheme != schemes::kFp16 && scheme != schemes::kFp32)
        << to_string(scheme);
  }
}

using Multipliers = OnEachPath;
SPRAT_ON_PATHS(Multipliers, std::vector<std::string>{"amx"});  // It has those of avx512 too.

/// Costs differ between CPUs, so each multiplier is made the cheapest in turn.
TEST_P(Multipliers, AreRightAtAnyCost) {
  cpu::KernelSet kernels = cpu::choose_kernels();
  cpu::substitute_kernels(&kernels);
  const auto check = [](cpu::Multiplier& multiplier, Code code) {
    if (multiplier.encode == nullptr) return;
    const cpu::Cost cost = std::exchange(multiplier.cost, {});
    for (int seed = 0; seed < 25; ++seed) {
      Dice dice(seed);
      Scheme scheme = any_scheme(dice);
      while (scheme.code != code) scheme = any_scheme(dice);
      const Weight weight = random_weight(dice, scheme, 256, dice.roll(16, 600));
      const Matrix x = random_input(dice, DType::BF16, dice.pick({1, 5, 8, 40}), weight.columns());
      const bool rounds = multiplier.operand == cpu::Operand::Int8;
      EXPECT_LT(
          error_of(weight, x, {.activations = rounds ? Activations::Int8 : Activations::Auto}),
          rounds ? kInt8Tolerance : kProductTolerance)
          << to_string(scheme) << ", seed " << seed;
    }
    multiplier.cost = cost;
  };
  for (int code = 0; code < cpu::kCodeCount; ++code) {
    for (auto& multiplier : kernels.multipliers[code]) check(multiplier, static_cast<Code>(code));
    for (auto& multiplier : kernels.variants[code]) check(multiplier, static_cast<Code>(code));
  }
}

/// `SPRAT_ISA` cannot name these kernels on a CPU that has bf16 products.
TEST(Dispatch, Avx512WithoutBf16RunsFp8) {
  if (path_under("avx512") != "avx512") GTEST_SKIP() << "this CPU lacks avx512";
  cpu::KernelSet kernels;
  cpu::add_avx512_kernels(kernels);
  Dice dice(3);
  const Weight weight = random_weight(dice, schemes::kFp8Block, cpu::kPanelRows, 300);
  const cpu::UnpackedWeight unpacked{Segment::split({&weight, 1}).front(), {}};
  const cpu::PackedWeight packed = cpu::pack_weights({&unpacked, 1}, {}).front();
  for (int tokens = 1; tokens < 9; ++tokens) {
    const Matrix x = random_input(dice, DType::F32, tokens, 300);
    const cpu::Method method =
        cpu::choose_method(kernels, packed, Activations::Wide, tokens, x.dtype);
    const int64_t scratch_bytes = cpu::scratch_bytes(packed);
    const auto memory = allocate(scratch_bytes + cpu::records_bytes(method, tokens), Device::cpu());
    auto* scratch = static_cast<std::byte*>(memory.get());
    const cpu::Records records = cpu::place_records(method, tokens, scratch + scratch_bytes);
    for (int token = 0; token < tokens; ++token) {
      cpu::prepare_token(packed, method, {&x.bytes[x.offset(token, 0)], x.dtype}, scratch, records,
                         token);
    }
    Matrix y(x.dtype, tokens, cpu::kPanelRows);
    cpu::multiply_panel(packed, method, 0, records, 0,
                        {reinterpret_cast<std::byte*>(y.bytes.data()), y.dtype, y.offset(1, 0),
                         tokens, cpu::kPanelRows});
    EXPECT_LT(relative_error(y.values(), reference::linear(weight, x.view())), 1e-6);
  }
}
#endif

using Limits = OnEachPath;
SPRAT_ON_PATHS(Limits, cpu_paths());

/// A loop that the compiler had removed would report far more than any core can do.
TEST_P(Limits, ArePositiveAndPhysical) {
  const auto is_physical =
      ::testing::AllOf(::testing::Gt(0), ::testing::Lt(2e13 * openmp_executor().concurrency()));
  const std::vector<std::byte> memory(64 << 20, std::byte{1});
  EXPECT_THAT(limits::cpu_read_bandwidth(memory), is_physical);
  EXPECT_THAT(limits::cpu_int8_peak(), is_physical);
  EXPECT_THAT(limits::cpu_float_peak(), is_physical);
  EXPECT_ERROR(limits::cpu_read_bandwidth({}), "found 0 bytes");
}

}  // namespace
}  // namespace sprat::test
