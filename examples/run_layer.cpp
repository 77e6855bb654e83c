// Runs one layer of a checkpoint on the CPU and, if there is one, on a GPU from a captured graph.
//
//     run_layer FOLDER [MODULE]

#include <sprat/sprat.h>
#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include <cstdio>
#include <random>
#include <vector>

#include "relative_error.h"

namespace {

constexpr int64_t kTokens = 4;
constexpr sprat::DType kType = sprat::DType::F32;

std::vector<float> run_on_cpu(const sprat::Linear& layer, const std::vector<float>& x) {
  // A forward never allocates: the caller brings the output and the workspace.
  std::vector<float> y(kTokens * layer.out_features());
  const size_t bytes = layer.workspace_bytes(kTokens);
  const auto workspace = sprat::allocate(bytes, layer.device());
  layer.forward({x.data(), kType, kTokens, layer.in_features()},
                {y.data(), kType, kTokens, layer.out_features()},
                {.workspace = {static_cast<std::byte*>(workspace.get()), bytes}});
  return y;
}

#ifdef WITH_CUDA
void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::vector<float> run_on_gpu(const sprat::Linear& layer, const std::vector<float>& x) {
  const sprat::Device gpu = layer.device();
  std::vector<float> y(kTokens * layer.out_features());
  const size_t bytes = layer.workspace_bytes(kTokens);
  const auto workspace = sprat::allocate(bytes, gpu);
  const auto input = sprat::allocate(x.size() * sizeof(float), gpu);
  const auto output = sprat::allocate(y.size() * sizeof(float), gpu);

  // On a GPU a forward only queues work, so even the first can be captured.
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamCreate(&stream));
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  layer.forward({input.get(), kType, kTokens, layer.in_features(), gpu},
                {output.get(), kType, kTokens, layer.out_features(), gpu},
                {.workspace = {static_cast<std::byte*>(workspace.get()), bytes}, .stream = stream});
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&replay, graph, 0));

  check(cudaMemcpy(input.get(), x.data(), x.size() * sizeof(float), cudaMemcpyHostToDevice));
  check(cudaGraphLaunch(replay, stream));
  check(cudaMemcpy(y.data(), output.get(), y.size() * sizeof(float), cudaMemcpyDeviceToHost));
  check(cudaGraphExecDestroy(replay));
  check(cudaGraphDestroy(graph));
  check(cudaStreamDestroy(stream));
  return y;
}
#endif

/// Prints the distance from the fp64 reference, and returns whether it is within the contract.
bool report(const sprat::Linear& layer, const std::vector<float>& y,
            const std::vector<double>& expected) {
  const double error = relative_error(y, expected);
  std::printf("%s: %s, relative error %.1e\n", to_string(layer.device()).c_str(),
              layer.launches(kTokens, kType).front().kernel.c_str(), error);
  return error <= 5e-3;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: run_layer FOLDER [MODULE]");
  const sprat::Checkpoint checkpoint(argv[1]);
  if (argc < 3 && checkpoint.modules().empty()) throw std::runtime_error("name a module");
  const std::string module = argc > 2 ? argv[2] : checkpoint.modules().front();
  const sprat::Weight weight = checkpoint.weight(module);
  const std::vector<float> bias = checkpoint.bias(module);
  std::printf("%s: %s\n", module.c_str(), to_string(weight.scheme()).c_str());

  std::vector<float> x(kTokens * weight.columns());
  std::mt19937 random(0);
  for (float& value : x) value = std::normal_distribution<float>()(random);
  sprat::LinearOptions options{.activations = sprat::Activations::Wide, .bias = bias};
  const std::vector<double> expected = sprat::reference::linear(
      weight, {x.data(), kType, kTokens, weight.columns()}, options.activations, bias);

  const sprat::Linear on_cpu(weight, options);
  if (!report(on_cpu, run_on_cpu(on_cpu, x), expected)) return 1;
#ifdef WITH_CUDA
  if (sprat::cuda_device_count() > 0) {
    options.device = sprat::Device::cuda();
    const sprat::Linear on_gpu(weight, options);
    if (!report(on_gpu, run_on_gpu(on_gpu, x), expected)) return 1;
  }
#endif
} catch (const std::exception& error) {  // Every failure in sprat is a sprat::Error.
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
