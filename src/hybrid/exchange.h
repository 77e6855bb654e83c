#pragma once

// The kernels that begin and end a pass of a hybrid layer. hybrid/mailbox.h has their protocol.

#include "cuda/route_kernels.h"
#include "hybrid/mailbox.h"

namespace sprat::hybrid {

/// What the GPU remembers between kernels, since a graph's arguments are the same in every replay.
struct ExchangeState {
  uint32_t number = 0;  ///< Of the latest request.
  uint32_t blocks_done = 0;
  uint32_t is_open = 0;  ///< Between a request and the reading of its answer.
  /// The mailbox's `answered` and `fault`, as the first block of the receiving kernel saw them.
  uint64_t relayed = 0;
};

/// Looks up and counts each route's expert, and with a mailbox sends the call to the CPU.
struct Sending {
  static constexpr int kThreads = 1024;

  cuda::Routes routes;
  int tokens = 0;
  /// For each expert. The GPU's places come first, and then the CPU's.
  const int32_t* places = nullptr;
  int gpu_places = 0;
  unsigned long long* counts = nullptr;  ///< For each expert.
  int32_t* route_places = nullptr;       ///< The result: -1 for a route that is skipped.

  Mailbox* mailbox = nullptr;
  ExchangeState* state = nullptr;
  Letter letter;
  Request request;  ///< But for its number.
  const std::byte* x = nullptr;
  int64_t x_stride_bytes = 0;
  int row_bytes = 0;
  bool copies_pieces = false;  ///< Rows are whole aligned pieces.
  bool may_be_open = false;    ///< The host abandoned the call before this one.

  static const void* kernel();
};

/// Writes the output: the GPU's sums, if it has any, and the CPU's answer, if there is a mailbox.
struct Receiving {
  static constexpr int kThreads = 256;

  cuda::OutputRows out;
  int tokens = 0;
  const float* sums = nullptr;  ///< With the letter's row stride.

  Mailbox* mailbox = nullptr;
  ExchangeState* state = nullptr;
  Letter letter;
  int64_t timeout_nanoseconds = 0;

  static const void* kernel();
};

static_assert(Letter::kRowAlignment == cuda::kThreadColumns);

}  // namespace sprat::hybrid
