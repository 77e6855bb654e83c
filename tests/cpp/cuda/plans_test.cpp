// Every kernel and split that the cost model may choose, and not only those that it does here.

#include <gmock/gmock.h>

#include <set>

#include "core/text.h"
#include "cuda/backend.h"
#include "cuda/gpu_segment.h"
#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

using Plans = OnEachPath;
SPRAT_ON_PATHS(Plans, gpu_paths());

/// Checks each candidate against the reference, and notes its kernel in `seen`.
void check_candidates(const Weight& weight, const Matrix& x, Activations mode,
                      std::set<const void*>& seen, std::set<const void*>& loaded) {
  Dice dice(0);
  const std::vector<float> bias = random_floats(dice, weight.rows());
  const auto packed = cuda::pack(Segment::split({&weight, 1}).front(), bias, mode, 0, {});
  const auto& segment = dynamic_cast<const cuda::GpuSegment&>(*packed);
  const std::vector<double> expected = reference::linear(weight, x.view(), mode, bias);
  for (const cuda::Kernel& kernel : segment.planner().kernels().matrix_kernels()) {
    if (kernel.duty == cuda::Duty::Linear) loaded.insert(kernel.function);
  }
  const cuda::InputPath path = segment.path(x.rows, x.dtype);
  const auto check = [&](const cuda::Plan& plan) {
    seen.insert(plan.kernel->function);
    const Matrix y = run_guarded(Device::cuda(), x, weight.rows(), segment.workspace_bytes(x.rows),
                                 [&](const auto& input, const auto& output, auto workspace) {
                                   segment.multiply(input, output, {workspace}, path, plan);
                                 });
    EXPECT_LT(relative_error(y.values(), expected), kProductTolerance)
        << text("{}, {} tokens of {}, {}", to_string(weight.scheme()), x.rows, to_string(x.dtype),
                to_string(plan));
  };
  segment.planner().for_each_candidate({static_cast<int>(x.rows), path.operand}, check);
}

TEST_P(Plans, EveryKernelAndSplitMatchesTheReference) {
  std::vector<Scheme> all(std::begin(schemes::kAll), std::end(schemes::kAll));
  for (const Code code : {Code::Int4, Code::Int8}) {
    all.push_back({.code = code, .group_size = 16, .scale_type = DType::F32, .zero_points = true});
  }
  Dice dice(1);
  std::set<const void*> seen;
  std::set<const void*> loaded;
  for (const Scheme& scheme : all) {
    const Weight weight = random_weight(dice, scheme, 330, 2048 + 9 * 16);
    for (const int64_t tokens : {5, 14, 33, 148}) {
      for (const DType dtype : {DType::BF16, DType::F16}) {
        const Matrix x = random_input(dice, dtype, tokens, weight.columns());
        check_candidates(weight, x, Activations::Wide, seen, loaded);
        if (scheme.input.is_quantized() && dtype == DType::BF16) {
          check_candidates(weight, x, Activations::Declared, seen, loaded);
        }
      }
    }
  }
  EXPECT_EQ(seen.size(), loaded.size()) << "some kernels never ran";
}

/// More blocks than the GPU holds, so persistent ones take several, and a last band that is short.
TEST_P(Plans, BlocksThatTakeSeveralTilesMatchTheReference) {
  Dice dice(2);
  std::set<const void*> seen;
  std::set<const void*> loaded;
  for (const Scheme& scheme : {schemes::kAwq, schemes::kW8a8, schemes::kFp8Block}) {
    // The last count leaves the output's rows unaligned.
    for (const auto& [columns, tokens] : {std::pair{128, 2300}, {640, 2300}, {128, 2302}}) {
      const Weight weight = random_weight(dice, scheme, 2200, columns);
      check_candidates(weight, random_input(dice, DType::BF16, tokens, columns),
                       Activations::Declared, seen, loaded);
    }
  }
}

/// The last task overlaps the one before it, so two blocks store some outputs.
TEST_P(Plans, ATokensBitsDoNotDependOnItsPlace) {
  Dice dice(10);
  for (const Scheme& scheme : {schemes::kAwq, schemes::kW8a8, schemes::kFp8Block}) {
    const Linear layer = layer_of(random_weight(dice, scheme, 2048, 1024));
    const std::vector<float> row = random_floats(dice, layer.in_features());
    for (const int64_t tokens : {100, 300, 2561}) {
      std::vector<float> same_rows;
      for (int64_t token = 0; token < tokens; ++token)
        same_rows.insert(same_rows.end(), row.begin(), row.end());
      const auto y = run(layer, Matrix(DType::BF16, std::ssize(row), same_rows)).values();
      EXPECT_TRUE(std::equal(y.begin() + layer.out_features(), y.end(), y.begin()))
          << to_string(scheme) << ", " << tokens << " tokens";
    }
  }
}

TEST_P(Plans, BlocksPairUpOnlyForSeveralWavesOnHopper) {
  Dice dice(9);
  const Linear layer = layer_of(random_weight(dice, schemes::kAwq, 4096, 4096));
  EXPECT_FALSE(layer.launches(64).front().kernel.ends_with("in pairs"));
  EXPECT_EQ(layer.launches(4096).front().kernel.ends_with("in pairs"), GetParam() == "hopper");
}

TEST_P(Plans, EightBitSchemesUseEightBitTensorCores) {
  Dice dice(3);
  const auto kernel_of = [&](const Scheme& scheme) {
    const Linear layer =
        layer_of(random_weight(dice, scheme, 4096, 1024), {.activations = Activations::Declared});
    return layer.launches(4096).front().kernel;
  };
  EXPECT_THAT(kernel_of(schemes::kW8a8), ::testing::HasSubstr("mma int8"));
  for (const Scheme& scheme :
       {schemes::kFp8, schemes::kFp8Tensor, schemes::kFp8Block, schemes::kW4afp8}) {
    EXPECT_THAT(kernel_of(scheme),
                ::testing::StartsWith(GetParam() == "hopper" ? "wgmma e4m3" : "mma fp16"));
  }
}

TEST_P(Plans, AutoRoundsInputsOnlyWhereThatIsFaster) {
  Dice dice(7);
  const Linear w8a8 = layer_of(random_weight(dice, schemes::kW8a8, 4096, 2048));
  EXPECT_EQ(w8a8.launches(1).front().activations, Activations::Wide);
  EXPECT_EQ(w8a8.launches(4096).front().activations, Activations::Declared);
  const Linear emulated = layer_of(random_weight(dice, schemes::kNvfp4, 256, 256));
  EXPECT_EQ(emulated.launches(4096).front().activations, Activations::Wide);
}

/// Tensor cores drop the low bits of an E4M3 sum, which a long row of one sign would expose.
TEST_P(Plans, LongEightBitSumsKeepTheirAccuracy) {
  constexpr int64_t kColumns = 28672;
  Dice dice(4);
  for (const Scheme& scheme : {schemes::kFp8, schemes::kW4afp8, schemes::kW8a8}) {
    StoredWeight stored = random_stored_weight(dice, scheme, 256, kColumns);
    std::vector<uint8_t> codes(256 * kColumns);
    for (uint8_t& code : codes)
      code = midpoint(scheme.code) + dice.roll(1, scheme.code == Code::Int4 ? 7 : 100);
    stored.codes = byte_codes(codes, kColumns);
    std::vector<float> inputs = random_floats(dice, 40 * kColumns);
    for (float& input : inputs) input = std::abs(input);
    EXPECT_LT(error_of(Weight(stored), Matrix(DType::F32, kColumns, inputs),
                       {.activations = Activations::Declared}),
              kProductTolerance)
        << to_string(scheme);
  }
}

/// Few rows are gathered where they lie, and many through shared memory, several to a block.
TEST_P(Plans, ActOrderGathersAnyNumberOfRows) {
  Dice dice(8);
  for (const auto& [columns, tokens] :
       {std::pair{1000, 7}, {1000, 5000}, {14336, 300}, {32768, 12}}) {
    const Weight weight = random_weight(dice, schemes::kActOrder, 64, columns);
    EXPECT_LT(error_of(weight, random_input(dice, DType::F16, tokens, columns)), kProductTolerance)
        << text("{} tokens of {}", tokens, columns);
  }
}

TEST_P(Plans, RowsTooLongForSharedMemoryAreStillGathered) {
  Dice dice(5);
  const Weight weight = random_weight(dice, schemes::kActOrder, 64, 53248);
  EXPECT_LT(error_of(weight, random_input(dice, DType::BF16, 4, 53248)), kProductTolerance);
}

TEST_P(Plans, OutputsPastTwoToThe31AreRight) {
  constexpr int64_t kTokens = 65536;
  constexpr int64_t kRows = 34816;
  Dice dice(6);
  const Weight weight = random_weight(dice, schemes::kFp8, kRows, 128);
  const Linear layer = layer_of(weight, {.activations = Activations::Declared});
  const Matrix x = random_input(dice, DType::BF16, kTokens, 128);
  const DeviceBytes input(x.bytes, device());
  const std::shared_ptr<void> output = allocate(kTokens * kRows * 2, device());
  const size_t needed = layer.workspace_bytes(kTokens);
  const std::shared_ptr<void> workspace = allocate(needed, device());
  layer.forward({input.data(), x.dtype, kTokens, 128, device()},
                {output.get(), x.dtype, kTokens, kRows, device()},
                {{static_cast<std::byte*>(workspace.get()), needed}});
  for (const int64_t token : {0, 61680, 61681, 65535}) {
    Matrix y(x.dtype, 1, kRows);
    ASSERT_EQ(cudaMemcpy(y.bytes.data(), static_cast<uint16_t*>(output.get()) + token * kRows,
                         y.bytes.size(), cudaMemcpyDefault),
              cudaSuccess);
    const ConstMatrixView row{&x.bytes[x.offset(token, 0)], x.dtype, 1, 128};
    EXPECT_LT(relative_error(y.values(), reference::linear(weight, row, Activations::Declared)),
              kProductTolerance);
  }
}

}  // namespace
}  // namespace sprat::test
