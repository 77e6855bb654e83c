#include "layouts/rearrange.h"

#include <algorithm>
#include <cstring>

#include "core/text.h"

namespace sprat::layouts {

std::string_view label(const Tensor& tensor, std::string_view role) {
  return tensor.name.empty() ? role : tensor.name;
}

void check_last_axes(const Tensor& tensor, std::string_view role,
                     std::initializer_list<int64_t> multiples) {
  const auto divides = [](int64_t multiple, int64_t size) { return size % multiple == 0; };
  if (tensor.shape.size() < multiples.size() ||
      !std::equal(multiples.begin(), multiples.end(), tensor.shape.end() - std::ssize(multiples),
                  divides)) {
    fail("{}: found shape {}, needed last axes that are multiples of {}", label(tensor, role),
         to_string(tensor.shape), to_string(multiples));
  }
  if (tensor.data == nullptr ||
      std::ranges::any_of(tensor.shape, [](int64_t size) { return size < 1; })) {
    fail("{}: found no elements in shape {}", label(tensor, role), to_string(tensor.shape));
  }
}

std::vector<int64_t> with_last_axes(const Tensor& tensor, std::initializer_list<int64_t> extents) {
  std::vector<int64_t> shape = tensor.shape;
  std::ranges::copy(extents, shape.end() - std::ssize(extents));
  return shape;
}

Tensor permuted(const Tensor& tensor, int axis, const std::function<int64_t(int64_t)>& source) {
  int64_t item_bytes = size_of(tensor.dtype);
  for (int inner = axis + 1; inner < 0; ++inner) item_bytes *= extent(tensor, inner);
  std::vector<int64_t> offsets(extent(tensor, axis));
  for (int64_t i = 0; i < std::ssize(offsets); ++i) offsets[i] = source(i) * item_bytes;

  std::vector<std::byte> bytes(tensor.nbytes());
  for (int64_t done = 0; done < std::ssize(bytes);) {
    const std::byte* line = tensor.data + done;
    for (const int64_t offset : offsets) {
      std::memcpy(&bytes[done], line + offset, item_bytes);
      done += item_bytes;
    }
  }
  return Tensor::owning(tensor.dtype, tensor.shape, std::move(bytes));
}

}  // namespace sprat::layouts
