#include "core/activate.h"
#include "cuda/device/route_weight.cuh"
#include "cuda/device/rows.cuh"
#include "cuda/route_kernels.h"
#include "sprat/moe.h"

namespace sprat::cuda {
namespace {

/// Calls `visit(route, token, expert)` for this thread's routes, reading a few ids at a time.
template <class Visitor>
SPRAT_DEVICE void for_each_route(const Sorting& job, Visitor visit) {
  constexpr int kBatch = 4;
  const int top_k = job.routes.top_k;
  const auto threads = static_cast<int>(blockDim.x);
  // Stepping the token and the choice spares a division for each route.
  const int token_step = threads / top_k;
  const int choice_step = threads % top_k;
  int token = static_cast<int>(threadIdx.x) / top_k;
  int choice = static_cast<int>(threadIdx.x) % top_k;
#pragma unroll 1
  for (auto first = static_cast<int>(threadIdx.x); token < job.tokens; first += kBatch * threads) {
    int tokens[kBatch];
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      tokens[i] = token;
      experts[i] = job.routes.expert(min(token, job.tokens - 1), choice);
      choice += choice_step;
      token += token_step + (choice >= top_k ? 1 : 0);
      choice -= choice >= top_k ? top_k : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (tokens[i] < job.tokens) visit(first + i * threads, tokens[i], experts[i]);
    }
  }
}

__global__ void __launch_bounds__(Sorting::kThreads)
    sort_routes(const __grid_constant__ Sorting job) {
  __shared__ int next_slot[kMostExperts];  // At first, each expert's count.
  __shared__ int slots_taken;
  __shared__ int wide_taken;
  __shared__ int narrow_taken;
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  for (int expert = thread; expert < job.routes.experts; expert += threads) next_slot[expert] = 0;
  if (thread == 0) slots_taken = wide_taken = narrow_taken = 0;
  wait_for_previous_kernel();
  release_next_kernel();
  __syncthreads();
  for_each_route(job, [&](int /*route*/, int /*token*/, int expert) {
    if (expert >= 0) atomicAdd(&next_slot[expert], 1);
  });
  __syncthreads();

  for (int expert = thread; expert < job.routes.experts; expert += threads) {
    const int count = next_slot[expert];
    if (count == 0) continue;
    const int first = atomicAdd(&slots_taken, round_up(count, kSlotAlignment));
    next_slot[expert] = first;
    const int width = job.grouping.wide_slots;
    const auto [wide, narrow] = job.grouping.cut(count);
    Group* list = job.wide_list + atomicAdd(&wide_taken, wide);
    for (int i = 0; i < wide; ++i)
      list[i] = {expert, first + i * width, min(width, count - i * width)};
    if (narrow == 0) continue;
    job.narrow_list[atomicAdd(&narrow_taken, 1)] = {expert, first + wide * width,
                                                    count - wide * width};
  }
  __syncthreads();

  for (int i = wide_taken + thread; i < job.most_wide; i += threads) job.wide_list[i] = {};
  for (int i = narrow_taken + thread; i < job.most_narrow; i += threads) job.narrow_list[i] = {};
  for_each_route(job, [&](int route, int token, int expert) {
    const int slot = expert < 0 ? -1 : atomicAdd(&next_slot[expert], 1);
    job.slots[route] = slot;
    if (slot >= 0 && job.slot_tokens != nullptr) job.slot_tokens[slot] = token;
  });
}

__global__ void __launch_bounds__(kRowThreads)
    scatter_tokens(const __grid_constant__ Scattering job) {
  wait_for_previous_kernel();
  release_next_kernel();
  const auto token = static_cast<int>(blockIdx.x);
  const unsigned at = (blockIdx.y * kRowThreads + threadIdx.x) * sizeof(uint4);
  if (at >= job.row_bytes) return;
  const uint4 piece = *reinterpret_cast<const uint4*>(job.tokens + token * job.stride_bytes + at);
#pragma unroll 1
  for (int choice = 0; choice < job.top_k; ++choice) {
    const int64_t slot = job.slots[token * job.top_k + choice];
    if (slot >= 0) *reinterpret_cast<uint4*>(job.out + slot * job.row_bytes + at) = piece;
  }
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
const void* Scattering::kernel() { return reinterpret_cast<const void*>(scatter_tokens); }
const void* Activating::kernel() { return reinterpret_cast<const void*>(activate_rows); }
const void* Combining::kernel() { return reinterpret_cast<const void*>(combine_routes); }

}  // namespace sprat::cuda
