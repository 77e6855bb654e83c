#pragma once

#include <cuda/ptx>

#include "cuda/device/ptx.cuh"

namespace sprat::cuda {

namespace ptx = ::cuda::ptx;

SPRAT_DEVICE void wait_for_phase(uint64_t* barrier, uint32_t phase) {
  while (!ptx::mbarrier_try_wait_parity(barrier, phase)) {
  }
}

/// Arrives at a barrier, which then also waits for that many bytes to be copied.
SPRAT_DEVICE void expect_bytes(uint64_t* barrier, uint32_t bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                 bytes);
}

/// Stores at the same place in another block of the cluster, and counts the bytes at its barrier.
SPRAT_DEVICE void send_to_block(int rank, float4* place, float4 value, uint64_t* barrier) {
  const float values[] = {value.x, value.y, value.z, value.w};
  ptx::st_async(static_cast<float*>(__cluster_map_shared_rank(place, rank)), values,
                static_cast<uint64_t*>(__cluster_map_shared_rank(barrier, rank)));
}

/// A thread's place in a ring of stages that bulk copies fill. Each stage has two barriers: one
/// that the copies complete, and one at which its readers hand it back.
class Ring {
 public:
  SPRAT_DEVICE Ring(std::byte* barriers, int stages)
      : barriers_(reinterpret_cast<uint64_t*>(barriers)), stages_(stages) {}

  /// Called by one thread for each stage, before a barrier of the whole block.
  SPRAT_DEVICE void initialize(int stage, uint32_t readers) const {
    ptx::mbarrier_init(filled(stage), 1);
    ptx::mbarrier_init(emptied(stage), readers);
    ptx::fence_proxy_async(ptx::space_shared);
  }

  SPRAT_DEVICE int stage() const { return stage_; }
  SPRAT_DEVICE uint64_t* filled(int stage) const { return barriers_ + 2 * stage; }

  SPRAT_DEVICE void advance() {
    if (++stage_ != stages_) return;
    stage_ = 0;
    phase_ ^= 1;
  }

  /// Waits until the current stage is free, which it is at once on the first lap.
  SPRAT_DEVICE void begin_filling(uint32_t bytes) const {
    wait_for_phase(emptied(stage_), phase_ ^ 1);
    expect_bytes(filled(stage_), bytes);
  }

  SPRAT_DEVICE void wait_until_filled() const { wait_for_phase(filled(stage_), phase_); }
  SPRAT_DEVICE void hand_back(int stage) const { ptx::mbarrier_arrive(emptied(stage)); }

 private:
  SPRAT_DEVICE uint64_t* emptied(int stage) const { return filled(stage) + 1; }

  uint64_t* barriers_;
  int stages_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace sprat::cuda
