#pragma once

// One pass of a hybrid layer over some tokens. The GPU multiplies its own experts, and the others
// are either sent to the CPU meanwhile or streamed through the GPU. The layer's GPU is current.

#include <chrono>

#include "hybrid/exchange.h"
#include "hybrid/store.h"

namespace sprat::hybrid {

/// What all passes of a layer share. Its addresses are the GPU's.
struct Wiring {
  Kernels kernels;
  unsigned long long* counts = nullptr;
  ExchangeState* state = nullptr;
  Mailbox* mailbox = nullptr;
  int64_t mailbox_bytes = 0;
  std::chrono::nanoseconds timeout{};

  OwnedStream copies = new_stream();
  OwnedEvent pass_began = new_event();
  OwnedEvent batch_landed = new_event();
  OwnedEvent landing_freed[2] = {new_event(), new_event()};
};

struct PassMethod {
  bool streams = false;
  bool rounds = false;       ///< Inputs, as the weights declare.
  bool may_defer = false;    ///< As in `Request`.
  bool may_be_open = false;  ///< As in `Sending`.
};

/// Queues all of a pass but its last kernel, and returns that kernel's job.
Receiving queue_pass(const Store& store, const Wiring& wiring, PassMethod method,
                     const ConstMatrixView& x, const Routing& routing, const MatrixView& y,
                     const RunContext& context);

/// Queues the kernel that waits for the CPU, if it has a part, and writes the output.
void queue_output(const Wiring& wiring, const Receiving& job, Stream stream);

}  // namespace sprat::hybrid
