#include "core/activate.h"
#include "cuda/device/route_weight.cuh"
#include "cuda/device/rows.cuh"
#include "cuda/route_kernels.h"
#include "sprat/moe.h"

namespace sprat::cuda {
namespace {

/// Calls `visit(token, choice, expert)` for this thread's routes of some tokens, reading a few ids
/// at a time.
template <int kBatch, class Visitor>
SPRAT_DEVICE void for_each_route(const Routes& routes, int first_token, int end_token,
                                 Visitor visit) {
  const unsigned top_k = routes.top_k;
  // A thread keeps its choice, which spares a division for each route.
  const auto step = static_cast<int>(blockDim.x / top_k);
  const auto choice = static_cast<int>(threadIdx.x % top_k);
  if (threadIdx.x >= step * top_k) return;
#pragma unroll 1
  for (auto token = static_cast<int>(first_token + threadIdx.x / top_k); token < end_token;
       token += kBatch * step) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      experts[i] = routes.expert(min(token + i * step, end_token - 1), choice);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (token + i * step < end_token) visit(token + i * step, choice, experts[i]);
    }
  }
}

/// The sum of `value` over the block's earlier threads. `total` gains the sum over all of them.
SPRAT_DEVICE int sum_before(int value, int& total) {
  __shared__ int of_warp[Sorting::kThreads / kWarpLanes];
  const unsigned lane = threadIdx.x % kWarpLanes;
  const unsigned warp = threadIdx.x / kWarpLanes;
  int through = value;
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const int earlier = __shfl_up_sync(~0U, through, distance);
    if (lane >= distance) through += earlier;
  }
  if (lane == kWarpLanes - 1) of_warp[warp] = through;
  __syncthreads();
  const int other = lane < blockDim.x / kWarpLanes ? of_warp[lane] : 0;
  const int before = total + __reduce_add_sync(~0U, lane < warp ? other : 0) + through - value;
  total += __reduce_add_sync(~0U, other);
  __syncthreads();
  return before;
}

/// Groups are ordered by their size in sixteens.
constexpr int kSizeClasses = 17;

/// `first_slots` has one more entry than there are experts.
SPRAT_DEVICE void list_groups(const Sorting& job, const int* first_slots, int* class_sizes,
                              int* class_ends) {
  const Grouping grouping = job.grouping;
  const auto for_each_expert = [&](auto visit) {
    for (int expert = static_cast<int>(threadIdx.x); expert < job.routes.experts;
         expert += static_cast<int>(blockDim.x)) {
      const int slots = first_slots[expert + 1] - first_slots[expert];
      if (slots > 0) visit(expert, slots, grouping.size(slots, 0) / 16);
    }
  };
  for_each_expert([&](int /*expert*/, int slots, int size_class) {
    atomicAdd(&class_sizes[size_class], grouping.groups(slots));
  });
  __syncthreads();
  const auto groups_above = [&](int size_class) {
    int groups = 0;
#pragma unroll
    for (int i = 0; i < kSizeClasses; ++i) groups += i > size_class ? class_sizes[i] : 0;
    return groups;
  };
  for_each_expert([&](int expert, int slots, int size_class) {
    const int groups = grouping.groups(slots);
    Group* list = job.list + groups_above(size_class) + atomicAdd(&class_ends[size_class], groups);
#pragma unroll 1
    for (int i = 0, done = 0; i < groups; ++i) {
      const int size = min(grouping.size(slots, i), slots - done);
      list[i] = {expert, first_slots[expert] + done, size};
      done += size;
    }
  });
  const int total = groups_above(-1);
  for (unsigned i = total + threadIdx.x; i <= job.most_groups; i += blockDim.x)
    job.list[i] = {.token = total};
}

/// The last block lists the groups, and places no routes.
__global__ void __launch_bounds__(Sorting::kThreads)
    sort_routes(const __grid_constant__ Sorting job) {
  // At first, each expert's routes in earlier blocks' shares, and its other routes.
  __shared__ int next_slots[kMostExperts];
  __shared__ int first_slots[kMostExperts + 1];
  __shared__ int classes[2][kSizeClasses];
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  const int experts = job.routes.experts;
  const int first_token = min(static_cast<int>(blockIdx.x) * job.block_tokens, job.tokens);
  for (int expert = thread; expert < experts; expert += threads)
    next_slots[expert] = first_slots[expert] = 0;
  if (thread < kSizeClasses) classes[0][thread] = classes[1][thread] = 0;
  release_next_kernel();
  fetch_arguments(job);
  wait_for_previous_kernel();
  __syncthreads();
  for_each_route<8>(job.routes, 0, job.tokens, [&](int token, int /*choice*/, int expert) {
    if (expert >= 0) atomicAdd(&(token < first_token ? next_slots : first_slots)[expert], 1);
  });
  __syncthreads();

  int total = 0;
  for (int expert = thread; expert - thread < experts; expert += threads) {
    const int first =
        sum_before(expert < experts ? next_slots[expert] + first_slots[expert] : 0, total);
    if (expert >= experts) continue;
    first_slots[expert] = first;
    next_slots[expert] += first;
  }
  if (thread == 0) first_slots[experts] = total;
  __syncthreads();

  if (first_token == job.tokens) return list_groups(job, first_slots, classes[0], classes[1]);
  for_each_route<1>(job.routes, first_token, min(first_token + job.block_tokens, job.tokens),
                    [&](int token, int choice, int expert) {
                      const int slot = expert < 0 ? -1 : atomicAdd(&next_slots[expert], 1);
                      job.slots[token * job.routes.top_k + choice] = slot;
                      if (slot >= 0) job.slot_tokens[slot] = token;
                    });
}

/// Unused slots hold anything, and so will their results.
__global__ void __launch_bounds__(kRowThreads)
    activate_rows(const __grid_constant__ Activating job) {
  wait_for_previous_kernel();
  release_next_kernel();
  const unsigned index = blockIdx.x * kRowThreads + threadIdx.x;
  const unsigned slot = index / job.row_pieces;
  const unsigned piece = index % job.row_pieces;
  if (slot >= job.slots) return;
  const auto load = [&](const uint16_t* rows, unsigned at, float (&values)[kThreadColumns]) {
    widen(reinterpret_cast<const uint4*>(rows + slot * job.stride)[at], values);
  };
  float gates[kThreadColumns] = {};
  float ups[kThreadColumns];
  if (job.is_interleaved) {
    float halves[2][kThreadColumns];
    load(job.up, 2 * piece, halves[0]);
    load(job.up, 2 * piece + 1, halves[1]);
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) {
      gates[i] = halves[2 * i / kThreadColumns][2 * i % kThreadColumns];
      ups[i] = halves[2 * i / kThreadColumns][2 * i % kThreadColumns + 1];
    }
  } else {
    if (job.gate != nullptr) load(job.gate, piece, gates);
    load(job.up, piece, ups);
  }
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) ups[i] = activate(job.activation, gates[i], ups[i]);
  reinterpret_cast<uint4*>(job.out)[index] = narrow<Operand::BF16>(ups);
}

__global__ void __launch_bounds__(kRowThreads)
    combine_routes(const __grid_constant__ Combining job) {
  static_assert(kMostRoutes <= kRowThreads);
  constexpr int kBatch = 8;  // Rows in flight.
  __shared__ int slots[kMostRoutes + kBatch];
  __shared__ float weights[kMostRoutes];
  fetch_arguments(job);
  wait_for_previous_kernel();
  release_next_kernel();
  const int token = static_cast<int>(blockIdx.x);
  const int choice = static_cast<int>(threadIdx.x);
  if (choice < job.routes.top_k) {
    slots[choice] = job.routes.slot(token, choice);
    weights[choice] = route_weight(job.routes, token, choice);
  } else if (choice < kMostRoutes + kBatch) {
    slots[choice] = -1;
  }
  const bool has_routes = __syncthreads_or(choice < job.routes.top_k && slots[choice] >= 0) != 0;
  const int column = static_cast<int>(blockIdx.y * kRowThreads + threadIdx.x) * kThreadColumns;
  if (column >= job.out.columns || (job.accumulates && !has_routes)) return;
  float sums[kThreadColumns] = {};
  if (job.accumulates) {
    const auto* earlier = reinterpret_cast<const uint4*>(job.out.at(token, column));
    widen(earlier[0], earlier[1], sums);
  }
#pragma unroll 1
  for (int first = 0; first < job.routes.top_k; first += kBatch) {
    uint4 pieces[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint16_t* row = job.products + slots[first + i] * job.product_stride;
      if (slots[first + i] >= 0) pieces[i] = *reinterpret_cast<const uint4*>(row + column);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (slots[first + i] < 0) continue;
      float values[kThreadColumns];
      widen(pieces[i], values);
#pragma unroll
      for (int j = 0; j < kThreadColumns; ++j)
        sums[j] = fmaf(values[j], weights[first + i], sums[j]);
    }
  }
  store(job.out, token, column, sums);
}

}  // namespace

const void* Sorting::kernel() { return reinterpret_cast<const void*>(sort_routes); }
const void* Activating::kernel() { return reinterpret_cast<const void*>(activate_rows); }
const void* Combining::kernel() { return reinterpret_cast<const void*>(combine_routes); }

}  // namespace sprat::cuda
