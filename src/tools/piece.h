#pragma once

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "checkpoint/shard_writer.h"
#include "tools/pacer.h"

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

inline Tensor slot(std::string name, DType dtype, std::vector<int64_t> shape) {
  return {std::move(name), dtype, std::move(shape), nullptr, nullptr};
}

inline std::span<const std::byte> data_of(const Tensor& tensor) {
  return {tensor.data, static_cast<size_t>(tensor.nbytes())};
}

}  // namespace sprat::tools
