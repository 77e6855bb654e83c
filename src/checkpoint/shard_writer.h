#pragma once

#include <span>
#include <vector>

#include "checkpoint/output_file.h"
#include "sprat/tensor.h"

namespace sprat::checkpoint {

/// A safetensors file whose header is written first, so that its data can follow in any order.
class ShardWriter {
 public:
  /// Only the names, types and shapes of `tensors` count.
  ShardWriter(const std::filesystem::path& path, std::span<const Tensor> tensors);

  /// Puts `bytes` at an offset in one of the tensors, by its position among them.
  void write(size_t tensor, int64_t offset, std::span<const std::byte> bytes) const;

  const OutputFile& file() const { return file_; }

 private:
  OutputFile file_;
  int64_t data_start_ = 0;
  std::vector<Range> places_;  ///< Of each tensor, from `data_start_`.
};

}  // namespace sprat::checkpoint
