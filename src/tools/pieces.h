#pragma once

#include <functional>
#include <span>
#include <vector>

#include "checkpoint/shard_writer.h"
#include "tools/pacer.h"
#include "tools/scheme_plan.h"

namespace sprat::tools {

/// Where the tensors of one piece go.
struct Sink {
  template <class Bytes>
  void write(size_t tensor, int64_t offset, const Bytes& values) const {
    shard.write(first_tensor + tensor, offset, std::as_bytes(std::span(values)));
  }

  const checkpoint::ShardWriter& shard;
  size_t first_tensor;
  Pacer& pacer;
};

/// Tensors of the new checkpoint that are made together, and so share a shard.
struct Piece {
  std::vector<Tensor> tensors;  ///< Without data.
  int64_t bytes_read = 0;       ///< By how much `write` advances the pacer.
  std::function<void(const Sink&)> write;
};

/// All tensors of the new checkpoint, in natural order. They refer to `model`, and read nothing of
/// it but biases until they are written.
std::vector<Piece> plan_pieces(const Inventory& model, const SchemePlan& plan);

}  // namespace sprat::tools
