// The backend of a build without CUDA.

#include "core/text.h"
#include "cuda/backend.h"

namespace sprat::cuda {

void refuse_without_cuda(int device) {
  fail("cannot use cuda:{}: sprat was built without CUDA; install it again with nvcc on PATH",
       device);
}

bool is_built() { return false; }

int device_count() { return 0; }

std::string_view kernel_path(int device) { refuse_without_cuda(device); }

std::shared_ptr<void> allocate(size_t /*bytes*/, int device) { refuse_without_cuda(device); }

void copy(void* /*target*/, const void* /*source*/, size_t /*bytes*/, int device) {
  refuse_without_cuda(device);
}

std::unique_ptr<PackedSegment> pack(const Segment& /*segment*/, std::span<const float> /*bias*/,
                                    Activations /*activations*/, int device,
                                    const PackContext& /*context*/) {
  refuse_without_cuda(device);
}

void store_kv(const ConstKvView& states, const KvScaleView& /*scales*/, const KvView& /*cache*/,
              const RunContext& /*context*/) {
  refuse_without_cuda(states.device.index);
}

void load_kv(const ConstKvView& cache, const KvScaleView& /*scales*/, const KvView& /*states*/,
             const RunContext& /*context*/) {
  refuse_without_cuda(cache.device.index);
}

void route(const ConstMatrixView& logits, const RouterOptions& /*options*/,
           const MatrixView& /*ids*/, const MatrixView& /*weights*/,
           const RunContext& /*context*/) {
  refuse_without_cuda(logits.device.index);
}

std::unique_ptr<PackedExperts> pack_experts(std::span<const Expert> /*experts*/,
                                            const MoeOptions& options,
                                            const PackContext& /*context*/) {
  refuse_without_cuda(options.device.index);
}

}  // namespace sprat::cuda
