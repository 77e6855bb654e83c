#include "cuda/runtime.h"

#include <array>

#include "core/text.h"

namespace sprat::cuda {
namespace {

/// A launch configuration, with room for its attributes.
class Configuration {
 public:
  Configuration(const LoadedKernel::Shape& shape, Stream stream) {
    config_.gridDim = shape.grid;
    config_.blockDim = shape.block;
    config_.dynamicSmemBytes = shape.shared_bytes;
    config_.stream = static_cast<cudaStream_t>(stream);
    config_.attrs = attributes_.data();
    if (shape.cluster_blocks > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {1, shape.cluster_blocks, 1};
    }
  }
  Configuration(const Configuration&) = delete;
  Configuration& operator=(const Configuration&) = delete;

  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    cudaLaunchAttribute& attribute = attributes_.at(config_.numAttrs++);
    attribute.id = id;
    return attribute.val;
  }

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchConfig_t config_{};
  std::array<cudaLaunchAttribute, 2> attributes_{};
};

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears an error that the process can survive, such as running out of
                       // memory.
  fail("CUDA could not {}: {}", action, cudaGetErrorString(status));
}

void* driver_function(const char* name) {
  constexpr unsigned kApiVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kApiVersion, cudaEnableDefault),
        "reach the GPU's driver");
  return function;
}

DeviceGuard::DeviceGuard(int device) {
  static const auto get_context = SPRAT_DRIVER_FUNCTION(cuCtxGetCurrent);
  get_context(&previous_);
  check(cudaSetDevice(device), "select the GPU");
}

DeviceGuard::~DeviceGuard() {
  static const auto set_context = SPRAT_DRIVER_FUNCTION(cuCtxSetCurrent);
  set_context(previous_);
}

LoadedKernel::LoadedKernel(const void* function, int most_shared_bytes) : function_(function) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, function), "load sprat's kernels");
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             most_shared_bytes),
        "reserve shared memory");
  registers_ = attributes.numRegs;
  most_threads_ = attributes.maxThreadsPerBlock;
  starts_early_ = attributes.ptxVersion >= 90;
}

int LoadedKernel::resident_clusters(const Shape& shape) const {
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, function_, Configuration(shape, nullptr).get()),
        "count resident clusters");
  return clusters;
}

void LoadedKernel::launch_with(const Shape& shape, Stream stream, const void** arguments) const {
  Configuration configuration(shape, stream);
  if (starts_early_) {
    configuration.add(cudaLaunchAttributeProgrammaticStreamSerialization)
        .programmaticStreamSerializationAllowed = 1;
  }
  check(cudaLaunchKernelExC(configuration.get(), function_, const_cast<void**>(arguments)),
        "launch a kernel");
}

}  // namespace sprat::cuda
