#include "checkpoint/shard_writer.h"

#include <algorithm>
#include <numeric>

#include "checkpoint/json_text.h"
#include "checkpoint/safetensors.h"
#include "core/arithmetic.h"
#include "core/text.h"

namespace sprat::checkpoint {

ShardWriter::ShardWriter(const std::filesystem::path& path, std::span<const Tensor> tensors)
    : file_(path), places_(tensors.size()) {
  // The format allows no gaps, so the widest types go first and every tensor is aligned.
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) { return -size_of(tensors[i].dtype); });
  std::string header = R"({"__metadata__":{"format":"pt"})";
  int64_t end = 0;
  for (const size_t index : order) {
    const Tensor& tensor = tensors[index];
    places_[index] = {end, end + tensor.nbytes()};
    header +=
        text(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", json_string(tensor.name),
             safetensors_name(tensor.dtype), to_string(tensor.shape), end, places_[index].end);
    end = places_[index].end;
  }
  header += '}';
  const uint64_t length = round_up(header.size(), sizeof(uint64_t));
  header.resize(length, ' ');
  file_.write(0, std::as_bytes(std::span(&length, 1)));
  file_.write(sizeof(length), std::as_bytes(std::span(header)));
  data_start_ = static_cast<int64_t>(sizeof(length) + length);
}

void ShardWriter::write(size_t tensor, int64_t offset, std::span<const std::byte> bytes) const {
  const Range place = places_.at(tensor);
  if (offset < 0 || offset + std::ssize(bytes) > place.size()) {
    fail("cannot put {} bytes at {} in a tensor of {}", bytes.size(), offset, place.size());
  }
  file_.write(data_start_ + place.begin + offset, bytes);
}

}  // namespace sprat::checkpoint
