#include <cuda/std/limits>

#include "cuda/device/route_weight.cuh"
#include "cuda/device/rows.cuh"
#include "hybrid/exchange.h"

namespace sprat::hybrid {
namespace {

template <class T>
SPRAT_DEVICE T* letter_part(Mailbox* mailbox, int64_t offset) {
  return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(mailbox) + offset);
}

SPRAT_DEVICE int first_index() { return static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x); }
SPRAT_DEVICE int index_step() { return static_cast<int>(gridDim.x * blockDim.x); }

SPRAT_DEVICE void report(Mailbox* mailbox, Fault fault) {
  *static_cast<volatile Fault*>(&mailbox->fault) = fault;
}

template <class Piece>
SPRAT_DEVICE void send_rows(const Sending& job) {
  const int pieces = job.row_bytes / static_cast<int>(sizeof(Piece));
  const int64_t stride_bytes = job.letter.row_stride * size_of(job.request.dtype);
  for (int index = first_index(); index < job.tokens * pieces; index += index_step()) {
    const int token = index / pieces;
    letter_part<Piece>(job.mailbox, job.letter.inputs + token * stride_bytes)[index % pieces] =
        reinterpret_cast<const Piece*>(job.x + token * job.x_stride_bytes)[index % pieces];
  }
}

SPRAT_DEVICE void place_routes(const Sending& job) {
  const int top_k = job.routes.top_k;
  // From the last thread down, since the first ones have rows to copy.
  for (int route = index_step() - 1 - first_index(); route < job.tokens * top_k;
       route += index_step()) {
    const int expert = job.routes.expert(route / top_k, route % top_k);
    const float weight = route_weight(job.routes, route / top_k, route % top_k);
    const int place = expert < 0 ? -1 : job.places[expert];
    job.route_places[route] = place;
    if (expert >= 0) atomicAdd(&job.counts[expert], 1);
    if (job.mailbox == nullptr) continue;
    letter_part<int32_t>(job.mailbox, job.letter.ids)[route] = place - job.gpu_places;
    letter_part<float>(job.mailbox, job.letter.weights)[route] = weight;
  }
}

__global__ void __launch_bounds__(Sending::kThreads) send(const __grid_constant__ Sending job) {
  cuda::wait_for_previous_kernel();
  cuda::release_next_kernel();
  if (job.mailbox == nullptr) return place_routes(job);
  // A warp in the middle has the least else to do.
  const bool rings = threadIdx.x == Sending::kThreads / 2;
  Request request = job.request;
  bool overlaps = false;
  if (rings) {
    request.number = job.state->number + 1;
    overlaps = blockIdx.x == 0 && atomicExch(&job.state->is_open, 1) != 0 && !job.may_be_open;
  }
  job.copies_pieces ? send_rows<uint4>(job) : send_rows<uint16_t>(job);
  place_routes(job);
  __syncthreads();
  if (!rings) return;
  if (overlaps) report(job.mailbox, Fault::Overlap);
  __threadfence_system();
  if (gridDim.x > 1) {
    if (atomicAdd(&job.state->blocks_done, 1) + 1 != gridDim.x) return;
    job.state->blocks_done = 0;
    __threadfence_system();  // Orders the other blocks' writes before the request too.
  }
  *static_cast<volatile uint64_t*>(&job.mailbox->request) = bits_as<uint64_t>(request);
  job.state->number = request.number;
}

SPRAT_DEVICE int64_t nanoseconds() {
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

SPRAT_DEVICE uint64_t load_acquire(const void* address) {
  uint64_t word;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}

/// False if there will be none. It acquires, so the block reads no earlier call's from a cache.
///
/// Reads of one line of host memory take turns, at over a microsecond each. So only the first block
/// watches the mailbox, and the others watch what it relays.
SPRAT_DEVICE bool wait_for_answer(const Receiving& job) {
  const bool relays = blockIdx.x == 0;
  const uint32_t number = job.state->number;
  const int64_t deadline = nanoseconds() + job.timeout_nanoseconds;
  Fault fault = Fault::None;
  for (;;) {
    const uint64_t word =
        relays ? load_acquire(&job.mailbox->answered) : load_acquire(&job.state->relayed);
    fault = static_cast<Fault>(word >> 32);
    if (static_cast<uint32_t>(word) == number || (relays && fault != Fault::None)) break;
    if (nanoseconds() < deadline) continue;
    fault = Fault::Timeout;
    report(job.mailbox, fault);
    break;
  }
  if (relays && gridDim.x > 1) {
    const uint64_t word = uint64_t{static_cast<uint32_t>(fault)} << 32 | number;
    asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(&job.state->relayed), "l"(word) : "memory");
  }
  return fault == Fault::None;
}

SPRAT_DEVICE void read_answer(const Receiving& job, int piece, cuda::RowPiece& values) {
  const uint4* answers = letter_part<uint4>(job.mailbox, job.letter.answers);
  if (job.letter.answer_type == DType::BF16) return cuda::widen(answers[piece], values);
  cuda::widen(answers[2 * piece], answers[2 * piece + 1], values);
}

__global__ void __launch_bounds__(Receiving::kThreads)
    receive(const __grid_constant__ Receiving job) {
  cuda::wait_for_previous_kernel();
  cuda::release_next_kernel();
  const bool has_failed =
      job.mailbox != nullptr && __syncthreads_or(threadIdx.x == 0 && !wait_for_answer(job)) != 0;
  const auto row_pieces = static_cast<int>(job.letter.row_stride / cuda::kThreadColumns);
  for (int piece = first_index(); piece < job.tokens * row_pieces; piece += index_step()) {
    cuda::RowPiece sums = {};
    cuda::RowPiece answer = {};
    if (job.sums != nullptr) {
      const uint4* words = reinterpret_cast<const uint4*>(job.sums) + 2 * int64_t{piece};
      cuda::widen(words[0], words[1], sums);
    }
    if (job.mailbox != nullptr) read_answer(job, piece, answer);
#pragma unroll
    for (int i = 0; i < cuda::kThreadColumns; ++i) {
      sums[i] = has_failed ? ::cuda::std::numeric_limits<float>::quiet_NaN() : sums[i] + answer[i];
    }
    store(job.out, piece / row_pieces, piece % row_pieces * cuda::kThreadColumns, sums);
  }
  // Calls that overlapped have mixed up their blocks.
  if (first_index() == 0) job.state->is_open = job.state->blocks_done = 0;
}

}  // namespace

const void* Sending::kernel() { return reinterpret_cast<const void*>(send); }
const void* Receiving::kernel() { return reinterpret_cast<const void*>(receive); }

}  // namespace sprat::hybrid
