// Kernels start before the previous one has finished, so chains of them must still see its results.

#include <gtest/gtest.h>

#include "core/text.h"
#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

using Streams = OnEachPath;
SPRAT_ON_PATHS(Streams, gpu_paths());

/// Each layer overwrites the buffer that the one before it read, and all share one workspace.
TEST_P(Streams, ACapturedChainGivesTheBitsOfOneLayerAtATime) {
  constexpr int64_t kWidth = 1024;
  Dice dice(1);
  std::vector<Linear> layers;
  for (const Scheme& scheme : schemes::kAll) {
    layers.push_back(
        layer_of(random_weight(dice, scheme, kWidth, kWidth),
                 {.activations = dice.pick({Activations::Wide, Activations::Declared})}));
  }
  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  for (const int64_t tokens : {1, 16, 64, 700}) {
    const Matrix x = random_input(dice, DType::BF16, tokens, kWidth);
    Matrix expected = x;
    size_t needed = 0;
    for (const Linear& layer : layers) {
      expected = run(layer, expected);
      needed = std::max(needed, layer.workspace_bytes(tokens));
    }
    ASSERT_TRUE(std::isfinite(expected.values().front()));
    const DeviceBytes input(x.bytes, device());
    const DeviceBytes buffers[] = {{x.bytes, device()}, {x.bytes, device()}};
    const DeviceBytes workspace(std::vector(needed, Matrix::kPoison), device());

    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
    for (size_t i = 0; i < layers.size(); ++i) {
      layers[i].forward(
          {(i == 0 ? input : buffers[i % 2]).data(), x.dtype, tokens, kWidth, device()},
          {buffers[(i + 1) % 2].data(), x.dtype, tokens, kWidth, device()},
          {{workspace.data(), needed}, stream});
    }
    ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    ASSERT_EQ(cudaGraphInstantiate(&replay, graph, 0), cudaSuccess);
    for (int round = 0; round < 200; ++round) {
      ASSERT_EQ(cudaGraphLaunch(replay, stream), cudaSuccess);
      ASSERT_TRUE(buffers[layers.size() % 2].read() == expected.bytes)
          << text("{} tokens, replay {}", tokens, round);
    }
    cudaGraphExecDestroy(replay);
    cudaGraphDestroy(graph);
  }
  cudaStreamDestroy(stream);
}

}  // namespace
}  // namespace sprat::test
