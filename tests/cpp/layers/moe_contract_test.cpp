// The execution contract: repeatable bits, independent tokens, and no memory but the caller's.

#include <gtest/gtest.h>

#include <thread>

#include "core/text.h"
#include "layers/allocations.h"
#include "support/experts.h"
#include "support/pretend_threads.h"
#include "support/schemes.h"

namespace sprat::test {
namespace {

using MoeContract = OnEachPath;
SPRAT_ON_PATHS(MoeContract, all_paths());

TEST_P(MoeContract, BitsDependOnNeitherTheCallNorTheThreads) {
  Dice dice(1);
  for (const Scheme& scheme : schemes::kAll) {
    const auto experts = random_experts(dice, scheme, 5, 200, 136, {.biases = true});
    const MoeOptions options{.device = device(), .activations = any_mode(dice)};
    for (const int64_t tokens : {1, 45}) {
      const Matrix x = random_input(dice, any_activation_type(dice), tokens, 200);
      const Routes routes = random_routes(dice, tokens, 7, 5);
      const Matrix expected = run(Moe(experts, options), x, routes);
      for (const int threads : {1, 3, 64}) {
        PretendThreads executor(threads);
        const Moe layer(experts, options, {.executor = &executor});
        EXPECT_EQ(run(layer, x, routes, executor).bytes, expected.bytes)
            << text("{}, {} tokens, {} threads", to_string(scheme), tokens, threads);
      }
    }
  }
}

TEST_P(MoeContract, SeveralThreadsMayRunOneLayer) {
  Dice dice(2);
  const Moe layer = moe_of(random_experts(dice, schemes::kActOrder, 4, 256, 256));
  std::vector<std::jthread> threads;
  for (const int64_t tokens : {2, 30}) {
    const Matrix x = random_input(dice, DType::F16, tokens, 256);
    const Routes routes = random_routes(dice, tokens, 2, 4);
    threads.emplace_back([&layer, x, routes, expected = run(layer, x, routes)] {
      PretendThreads alone(1);
      for (int call = 0; call < 10; ++call) {
        EXPECT_EQ(run(layer, x, routes, alone).bytes, expected.bytes);
      }
    });
  }
}

TEST_P(MoeContract, ANanInputOrWeightSpoilsAllOfItsTokenAndNoOther) {
  for (int seed = 0; seed < 150; ++seed) {
    Dice dice(seed);
    const int64_t hidden = dice.roll(1, 150);
    const MoeOptions options{.activations = any_mode(dice),
                             .activation = any_activation(dice),
                             .weight_on_input = dice.flip()};
    const Moe layer = moe_of(random_experts(dice, any_scheme(dice), 3, hidden, dice.roll(1, 100),
                                            {.gated = options.activation.is_gated()}),
                             options);
    const int64_t tokens = dice.pick({1, 3, 9, 50});
    Matrix x = random_input(dice, any_activation_type(dice), tokens, hidden);
    Routes routes = random_routes(dice, tokens, 2, 3);
    const std::vector<float> clean = run(layer, x, routes).values();
    const int64_t token = dice.roll(0, tokens - 1);
    Matrix& spoiled = dice.roll(0, 2) == 0 ? routes.weights : x;
    spoiled.set(token, dice.roll(0, spoiled.columns - 1), dice.pick({NAN, -NAN}));
    const std::vector<float> y = run(layer, x, routes).values();
    for (int64_t at = 0; at < std::ssize(y); ++at) {
      ASSERT_TRUE(at / hidden == token ? !std::isfinite(y[at]) : y[at] == clean[at])
          << "seed " << seed;
    }
  }
}

/// Runs what `queue(stream)` queues: on a GPU, by capturing it in a graph and replaying that.
template <class Queue>
void replay_on(Device device, const Queue& queue) {
  if (!device.is_cuda()) return queue(nullptr);
#ifdef SPRAT_WITH_CUDA
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  queue(stream);
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&replay, graph, 0), cudaSuccess);
  for (int time = 0; time < 2; ++time) EXPECT_EQ(cudaGraphLaunch(replay, stream), cudaSuccess);
  EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
#endif
}

/// The router and then the layer, as an engine runs them. Neither may allocate.
Matrix replay_block(const Moe& layer, const Matrix& x, const Matrix& logits, int64_t top_k) {
  const Device device = layer.options().device;
  const DeviceMatrix scores(logits, device);
  const DeviceMatrix ids(Matrix(DType::I32, x.rows, top_k), device);
  const DeviceMatrix weights(Matrix(DType::F32, x.rows, top_k), device);
  const auto block = [&](const auto& input, const auto& output, auto workspace) {
    replay_on(device, [&](Stream stream) {
      const int64_t before = allocations;
      route(scores.view(), {}, ids.output(), weights.output(), {.stream = stream});
      layer.forward(input, {ids.view(), weights.view()}, output, {workspace, stream});
      // The driver itself allocates a graph's nodes.
      EXPECT_TRUE(device.is_cuda() || allocations == before);
    });
  };
  return run_guarded(device, x, x.columns, layer.workspace_bytes(x.rows, top_k), block);
}

TEST_P(MoeContract, RowsThatPadAGraphDoNotTouchTheRealOnes) {
  constexpr int64_t kReal = 8;
  Dice dice(3);
  for (const Scheme& scheme : schemes::kAll) {
    const auto experts = random_experts(dice, scheme, 4, 256, 128);
    for (const Activations mode : {Activations::Wide, Activations::Declared}) {
      const Moe layer = moe_of(experts, {.activations = mode});
      std::vector<float> x = random_floats(dice, 64 * 256);
      std::vector<float> logits = random_floats(dice, 64 * 4);
      const auto padded_with = [&](float padding) {
        std::fill(x.begin() + kReal * 256, x.end(), padding);
        std::fill(logits.begin() + kReal * 4, logits.end(), padding);
        return replay_block(layer, {DType::BF16, 256, x}, {DType::F32, 4, logits}, 2)
            .some_rows({0, kReal});
      };
      const Matrix y = padded_with(NAN);
      SCOPED_TRACE(text("{}, {}", to_string(scheme), to_string(mode)));
      EXPECT_EQ(y.bytes, padded_with(0).bytes);
      EXPECT_EQ(relative_error(y.values(), y.values()), 0) << "a real row has a NaN";
    }
  }
}

TEST_P(MoeContract, AForwardNeverAllocates) {
  Dice dice(4);
  for (const Scheme& scheme : schemes::kAll) {
    const int64_t at_start = allocations;
    const Moe layer =
        moe_of(random_experts(dice, scheme, 3, 128, 64, {.input_scales = dice.flip()}),
               {.activations = any_mode(dice)});
    ASSERT_GT(allocations, at_start) << "allocations are not being counted";
    for (const int64_t tokens : {1, 50}) {
      const Routes routes = random_routes(dice, tokens, 2, 3);
      const DeviceMatrix ids(routes.ids, device());
      const DeviceMatrix weights(routes.weights, device());
      const auto forward = [&](const auto& input, const auto& output, auto workspace) {
        const int64_t before = allocations;
        layer.forward(input, {ids.view(), weights.view()}, output, {workspace});
        EXPECT_EQ(allocations, before) << to_string(scheme);
      };
      run_guarded(device(), random_input(dice, DType::BF16, tokens, 128), 128,
                  layer.workspace_bytes(tokens, 2), forward);
    }
  }
}

TEST_P(MoeContract, PackedWeightsComeFromTheCallersAllocator) {
  Dice dice(5);
  size_t taken = 0;
  const auto counting = [&](size_t bytes, Device where) {
    taken += bytes;
    return allocate(bytes, where);
  };
  const Moe layer(random_experts(dice, schemes::kActOrder, 3, 256, 256, {.biases = true}),
                  {.device = device()}, {.allocator = counting});
  EXPECT_EQ(layer.nbytes(), taken);
  EXPECT_GE(taken, 3 * 3 * 256 * 256 / 2);
}

TEST_P(MoeContract, TheWorkspaceForSomeTokensServesFewer) {
  Dice dice(6);
  for (int round = 0; round < 40; ++round) {
    const Moe layer = moe_of(random_experts(dice, any_scheme(dice), dice.pick({1, 3, 20}),
                                            dice.roll(1, 140), dice.roll(1, 70)),
                             {.activations = any_mode(dice)});
    const int64_t top_k = dice.pick({1, 2, 8});
    for (int64_t tokens = 1, fewer = 0; tokens < 100'000; tokens += 1 + tokens / 16) {
      ASSERT_GE(layer.workspace_bytes(tokens, top_k), layer.workspace_bytes(fewer, top_k))
          << text("round {}, {} tokens", round, tokens);
      fewer = tokens;
    }
  }
}

TEST_P(MoeContract, LongPromptsGoInChunksThroughABoundedWorkspace) {
  constexpr int64_t kTopK = 8;
  Dice dice(7);
  const auto experts = random_experts(dice, schemes::kInt4G32, 8, 32, 32, {.biases = true});
  const Moe layer = moe_of(experts);
  const size_t bound = layer.workspace_bytes(int64_t{1} << 25, kTopK);
  int64_t chunk = 1;
  while (layer.workspace_bytes(chunk, kTopK) < bound) chunk *= 2;
  ASSERT_LE(chunk, 8192);
  const int64_t tokens = 2 * chunk + 3;
  const Matrix x = random_input(dice, DType::F16, tokens, 32, {.gap = 3});
  const Routes routes = random_routes(dice, tokens, kTopK, 9, {DType::I64, DType::BF16, 1});
  const std::vector<float> y = run(layer, x, routes).values();
  const std::vector<double> expected = expected_of(layer, experts, x, routes);
  EXPECT_LT(relative_error(y, expected), kWideMoeTolerance);
  EXPECT_LT(relative_error(std::span(y).last(96), std::span(expected).last(96)), kWideMoeTolerance);
}

}  // namespace
}  // namespace sprat::test
