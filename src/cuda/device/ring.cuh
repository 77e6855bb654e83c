#pragma once

#include <cuda/ptx>

#include "cuda/device/wgmma.cuh"
#include "cuda/wgmma_schedule.h"

namespace sprat::cuda {

namespace ptx = ::cuda::ptx;

SPRAT_DEVICE void wait_for_phase(uint64_t* barrier, uint32_t phase) {
  while (!ptx::mbarrier_try_wait_parity(barrier, phase)) {
  }
}

// One lane issues each of the next four. They are predicated, since a branch would keep the
// compiler from using uniform registers in the whole loop.

/// Arrives at a barrier, which then also waits for that many bytes to be copied.
SPRAT_DEVICE void expect_bytes_if(bool condition, uint64_t* barrier, uint32_t bytes) {
  asm volatile(SPRAT_IF "mbarrier.arrive.expect_tx.shared.b64 _, [%1], %2; }" ::"r"(int{condition}),
               "r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

/// What `is_read_once` is the first to leave L2.
SPRAT_DEVICE void copy_bulk_if(bool condition, std::byte* to, const std::byte* from, uint32_t bytes,
                               uint64_t* barrier, bool is_read_once) {
#define SPRAT_COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
  if (is_read_once) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(
        SPRAT_IF SPRAT_COPY ".L2::cache_hint [%1], [%2], %3, [%4], %5; }" ::"r"(int{condition}),
        "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
        : "memory");
  } else {
    asm volatile(SPRAT_IF SPRAT_COPY " [%1], [%2], %3, [%4]; }" ::"r"(int{condition}),
                 "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
  }
#undef SPRAT_COPY
}

/// `to_pair` writes the same place, and counts at the same barrier, in both blocks of a cluster.
SPRAT_DEVICE void copy_box_if(bool condition, std::byte* to, const void* map, int byte, int token,
                              uint64_t* barrier, bool to_pair) {
#define SPRAT_COPY(kind, blocks)                                                                  \
  asm volatile(                                                                                   \
      SPRAT_IF "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" kind \
               " [%1], [%2, {%3, %4}], [%5]" blocks "; }" ::"r"(int{condition}),                  \
      "r"(shared_address(to)), "l"(map), "r"(byte), "r"(token), "r"(shared_address(barrier))      \
      : "memory")
  if (to_pair) {
    SPRAT_COPY(".multicast::cluster", ", 3");
  } else {
    SPRAT_COPY("", "");
  }
#undef SPRAT_COPY
}

/// At the same barrier in another block of the cluster.
SPRAT_DEVICE void arrive_in_block_if(bool condition, int rank, uint64_t* barrier) {
  asm volatile("{ .reg .b32 to; mapa.shared::cluster.u32 to, %2, %1;" SPRAT_IF
               "mbarrier.arrive.shared::cluster.b64 _, [to]; } }" ::"r"(int{condition}),
               "r"(rank), "r"(shared_address(barrier))
               : "memory");
}

/// Makes a barrier wait for this thread's copies too, without counting as an arrival.
SPRAT_DEVICE void await_copies_at(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

/// Stores at the same place in another block of the cluster, and counts the bytes at its barrier.
SPRAT_DEVICE void send_to_block_if(bool condition, int rank, float4* place, float4 value,
                                   uint64_t* barrier) {
  asm volatile(
      "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %2, %1; mapa.shared::cluster.u32 done, "
      "%3, %1;" SPRAT_IF
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%4, %5, %6, %7}, "
      "[done]; } }" ::"r"(int{condition}),
      "r"(rank), "r"(shared_address(place)), "r"(shared_address(barrier)), "f"(value.x),
      "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

/// A thread's place in a ring of slots, which the producer's warps fill and the consumers' hand
/// back. Both sides ask for the same sizes in the same order, and so find the same addresses.
class Ring {
 public:
  static constexpr unsigned kSlots = WgmmaSchedule::kMostSlots + 2;

  /// What the producer says of a task's first slot, and of its output slot.
  struct alignas(16) Label {
    int tokens;  ///< 0 after the last task.
    int first_token;
    int row_block;
    int offset;
  };

  /// The label of a task without an output slot.
  static constexpr unsigned kOnlyTask = 1;

  struct Slot {
    unsigned number;
    int offset;
  };

  /// The compiler would work out the address of `shared` anew in every round, from a slow register.
  SPRAT_DEVICE Ring(std::byte* shared, int bytes)
      : shared_(static_cast<std::byte*>(
            __cvta_shared_to_generic(static_cast<unsigned>(uniform(shared_address(shared)))))),
        bytes_(bytes) {}

  /// Called by the consumers' warps, before a barrier of the whole block. `fillers` warps fill each
  /// slot. A warp sets up only one barrier at a time, in about 40 ns.
  SPRAT_DEVICE void initialize(unsigned warp, int fillers, bool is_paired) const {
    if (!is_elected()) return;
#pragma unroll
    for (unsigned slot = 0; slot < kSlots; slot += WgmmaSchedule::kConsumerWarps) {
      ptx::mbarrier_init(filled(slot + warp), fillers);
      ptx::mbarrier_init(emptied(slot + warp), WgmmaSchedule::kConsumerWarps);
      if (is_paired) ptx::mbarrier_init(offered(slot + warp), 1);
    }
    publish_barriers();
  }

  /// Called by one thread, before the same barrier.
  SPRAT_DEVICE void expect_terms() const { ptx::mbarrier_init(terms_barrier(), kPanelTiles); }

  /// Called by one thread, before the same barrier.
  SPRAT_DEVICE void expect_sums(int bytes) const {
    ptx::mbarrier_init(sums_barrier(), 1);
    expect_bytes_if(true, sums_barrier(), bytes);
    publish_barriers();
  }

  SPRAT_DEVICE int bytes() const { return bytes_; }
  SPRAT_DEVICE unsigned next_number() const { return next_number_; }

  /// A slot that would pass the end of the ring starts at its beginning.
  SPRAT_DEVICE bool wraps(int bytes) const { return end_ + bytes > bytes_; }

  SPRAT_DEVICE Slot take(int bytes) {
    const int offset = wraps(bytes) ? 0 : end_;
    end_ = offset + bytes;
    return {next_number_++, offset};
  }

  SPRAT_DEVICE std::byte* at(int offset) const { return shared_ + kSlotAlignment + offset; }
  SPRAT_DEVICE Label& label(unsigned number) const { return control().labels[number % kSlots]; }
  SPRAT_DEVICE uint64_t* filled(unsigned number) const {
    return &control().filled[number % kSlots];
  }
  /// Completes when a pair's other block has room for a stage. `stage` leaves out output slots.
  SPRAT_DEVICE uint64_t* offered(unsigned stage) const {
    return &control().offered[stage % kSlots];
  }
  /// For a producer warp's own use.
  SPRAT_DEVICE unsigned& start(int warp, unsigned number) const {
    return control().starts[warp][number % kSlots];
  }
  /// For a block that has only one task, and no output slot.
  SPRAT_DEVICE uint64_t* terms_barrier() const { return &control().terms; }
  /// Completes when the sums of the cluster's other blocks have arrived.
  SPRAT_DEVICE uint64_t* sums_barrier() const { return &control().sums; }

  SPRAT_DEVICE void wait_until_filled(unsigned number) const {
    wait_for_phase(filled(number), number / kSlots % 2);
  }
  SPRAT_DEVICE void wait_until_emptied(unsigned number) const {
    wait_for_phase(emptied(number), number / kSlots % 2);
  }
  SPRAT_DEVICE void wait_until_offered(unsigned stage) const {
    wait_for_phase(offered(stage), stage / kSlots % 2);
  }
  /// Called by a whole warp, once it has finished with the slot.
  SPRAT_DEVICE void hand_back(unsigned number, bool condition = true) const {
    asm volatile(SPRAT_IF
                 "mbarrier.arrive.shared.b64 _, [%1]; }" ::"r"(int{is_elected() && condition}),
                 "r"(shared_address(emptied(number)))
                 : "memory");
  }

 private:
  struct Control {
    uint64_t filled[kSlots];
    uint64_t emptied[kSlots];
    uint64_t offered[kSlots];
    Label labels[kSlots];
    unsigned starts[kPanelTiles][kSlots];
    uint64_t terms;
    uint64_t sums;
  };
  static_assert(sizeof(Control) <= kSlotAlignment);

  /// To bulk copies and to the cluster.
  static SPRAT_DEVICE void publish_barriers() {
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }

  SPRAT_DEVICE Control& control() const { return *reinterpret_cast<Control*>(shared_); }
  SPRAT_DEVICE uint64_t* emptied(unsigned number) const {
    return &control().emptied[number % kSlots];
  }

  std::byte* shared_;
  int bytes_;
  int end_ = 0;
  unsigned next_number_ = 0;
};

}  // namespace sprat::cuda
