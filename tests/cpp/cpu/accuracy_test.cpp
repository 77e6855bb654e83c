#include <gtest/gtest.h>
#include <sys/mman.h>

#include "core/text.h"
#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

using CpuAccuracy = OnEachPath;
SPRAT_ON_PATHS(CpuAccuracy, cpu_paths());

TEST_P(CpuAccuracy, LongPromptsGoInPassesWithinABoundedWorkspace) {
  Dice dice(3);
  const Weight weight = random_weight(dice, schemes::kAwq, 8, 16384);
  EXPECT_LT(error_of(weight, random_input(dice, DType::BF16, 391, 16384)), kProductTolerance);
  const Linear layer(weight);
  EXPECT_EQ(layer.workspace_bytes(1 << 20), layer.workspace_bytes(391));
}

/// Pages that are never touched cost nothing, so a long stride stands in for a huge batch.
TEST_P(CpuAccuracy, OffsetsPastTwoToThe31AreRight) {
  constexpr int64_t kTokens = 256;
  constexpr int64_t kStride = int64_t{34816} * 256;
  constexpr size_t kBytes = kTokens * kStride * 2;
  void* mapped = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(mapped, MAP_FAILED);
  const std::shared_ptr<uint16_t> rows(static_cast<uint16_t*>(mapped),
                                       [](void* start) { munmap(start, kBytes); });

  Dice dice(2);
  const Linear layer(random_weight(dice, schemes::kFp8, 64, 64));
  const Matrix x = random_input(dice, DType::BF16, kTokens, 64);
  for (int64_t token = 0; token < kTokens; ++token) {
    std::memcpy(rows.get() + token * kStride, &x.bytes[x.offset(token, 0)], 128);
  }
  const size_t bytes = layer.workspace_bytes(kTokens);
  const std::shared_ptr<void> workspace = allocate(bytes, Device::cpu());
  layer.forward({rows.get(), x.dtype, kTokens, 64, Device::cpu(), kStride},
                {rows.get() + 64, x.dtype, kTokens, 64, Device::cpu(), kStride},
                {{static_cast<std::byte*>(workspace.get()), bytes}});
  Matrix y(x.dtype, kTokens, 64);
  for (int64_t token = 0; token < kTokens; ++token) {
    std::memcpy(&y.bytes[y.offset(token, 0)], rows.get() + token * kStride + 64, 128);
  }
  EXPECT_EQ(y.bytes, run(layer, x).bytes);
}

TEST_P(CpuAccuracy, UnquantizedLayersKeepTheAccuracyOfFp32) {
  Dice dice(4);
  for (const Scheme& scheme : {schemes::kFp32, schemes::kFp16, schemes::kBf16}) {
    const Weight weight = random_weight(dice, scheme, 100, 1000);
    for (const int64_t tokens : {1, 40}) {
      const Matrix x = random_input(dice, DType::F32, tokens, 1000);
      EXPECT_LT(error_of(weight, x), 1e-6) << to_string(scheme);
      EXPECT_LT(error_of(weight, x, {.activations = Activations::Int8}), 1e-6) << to_string(scheme);
    }
  }
}

/// AVX2 keeps two 16-bit sums in a lane, for as many columns as the zero point allows.
TEST_P(CpuAccuracy, ByteSumsOfSymmetricCodesReachTheirBoundsWithoutWrapping) {
  constexpr int64_t kColumns = 256;
  const InputFormat lowest_code{
      .type = InputFormat::Type::Int8, .scaling = InputFormat::Scaling::Static, .scale = 0x1p-7F};
  Dice dice(5);
  for (const auto& [code, extreme] :
       {std::pair{Code::Int4, 0}, {Code::Int4, 15}, {Code::E2M1, 7}, {Code::E2M1, 15}}) {
    StoredWeight stored =
        random_stored_weight(dice, {.code = code, .input = lowest_code}, 16, kColumns);
    stored.codes = byte_codes(std::vector<uint8_t>(16 * kColumns, extreme), kColumns);
    const Weight weight(stored);
    // The two sums take columns 0 and 1 of every four, and columns 2 and 3.
    for (const auto& [first, last] :
         {std::pair{2.0F, 2.0F}, {-2.0F, -2.0F}, {2.0F, 0.0F}, {-2.0F, 0.0F}, {0.0F, -2.0F}}) {
      std::vector<float> inputs(kColumns);
      for (int64_t k = 0; k < kColumns; ++k) inputs[k] = k % 4 < 2 ? first : last;
      for (const Activations mode : {Activations::Declared, Activations::Int8}) {
        EXPECT_LT(error_of(weight, Matrix(DType::F32, kColumns, inputs), {.activations = mode}),
                  1e-6)
            << text("{} {}, inputs {} and {}, {}", to_string(code), extreme, first, last,
                    to_string(mode));
      }
    }
  }
}

/// Every way to fill AMX's matrices with tokens, and rows of several slabs with a short last step.
TEST_P(CpuAccuracy, EveryCountOfTokensInABlockIsRight) {
  Dice dice(6);
  for (const Scheme& scheme : {schemes::kW8a8, schemes::kAwq}) {
    const Weight weight = random_weight(dice, scheme, 40, 1072);
    for (int64_t tokens = 1; tokens <= 66; ++tokens) {
      EXPECT_LT(error_of(weight, random_input(dice, DType::BF16, tokens, 1072)), kProductTolerance)
          << to_string(scheme) << ", " << tokens << " tokens";
    }
  }
}

/// Multiplying by one input at a time reads the packed weights back.
TEST_P(CpuAccuracy, PackingIsLossless) {
  for (int seed = 0; seed < 150; ++seed) {
    Dice dice(seed);
    const Weight weight =
        random_weight(dice, any_scheme(dice), dice.roll(1, 70), dice.roll(1, 300));
    const int64_t columns = weight.columns();
    const std::vector<float> dense = weight.dequantize();
    const Linear layer(weight, {.activations = Activations::Wide});
    const std::vector<float> y = run(layer, identity(DType::F32, columns)).values();
    for (int64_t at = 0; at < std::ssize(dense); ++at) {
      ASSERT_FLOAT_EQ(y[at % columns * weight.rows() + at / columns], dense[at]) << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace sprat::test
