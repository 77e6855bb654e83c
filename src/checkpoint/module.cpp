#include "checkpoint/module.h"

#include <algorithm>
#include <utility>

#include "core/text.h"

namespace sprat::checkpoint {
namespace {

bool fits(int64_t extent, int64_t wanted) {
  return wanted == kAny ? extent >= 1 && extent <= kMaxExtent : extent == wanted;
}

std::string describe(Shape shape) {
  std::string extents;
  for (const int64_t extent : shape) {
    extents += extents.empty() ? "" : ", ";
    extents += extent == kAny ? text("1 to {}", kMaxExtent) : text("{}", extent);
  }
  return text("the shape [{}]", extents);
}

std::string describe(Types types) {
  std::string names;
  for (const DType dtype : types)
    names += text("{}{}", names.empty() ? "" : " or ", to_string(dtype));
  return names;
}

}  // namespace

void reject(const Tensor& tensor, std::string_view needed) {
  fail("{}: found {} {}, needed {}", tensor.name, to_string(tensor.dtype), to_string(tensor.shape),
       needed);
}

Module::Module(const Model& model, std::string name, std::vector<Entry> entries, bool transposed)
    : model_(&model),
      name_(std::move(name)),
      entries_(std::move(entries)),
      transposed_(transposed) {}

bool Module::has(std::string_view suffix) const {
  return std::ranges::find(entries_, suffix, &Entry::suffix) != entries_.end();
}

bool Module::has(std::string_view suffix, DType dtype) const {
  return has(suffix) && peek(suffix).dtype == dtype;
}

std::string_view Module::spelling(std::initializer_list<std::string_view> suffixes) const {
  const auto* found = std::ranges::find_if(suffixes, [&](auto suffix) { return has(suffix); });
  return found == suffixes.end() ? *suffixes.begin() : *found;
}

size_t Module::index_of(std::string_view suffix) const {
  const auto found = std::ranges::find(entries_, suffix, &Entry::suffix);
  if (found != entries_.end()) return found - entries_.begin();
  std::string stored;
  for (const Entry& entry : entries_) stored += (stored.empty() ? "" : ", ") + entry.suffix;
  fail("{}.{} is missing; this quantized module has only {:.200}", name_, suffix, stored);
}

const Tensor& Module::peek(std::string_view suffix) const {
  return entries_[index_of(suffix)].tensor;
}

Tensor Module::take(std::string_view suffix, Types types) {
  Entry& entry = entries_[index_of(suffix)];
  if (std::ranges::find(types, entry.tensor.dtype) == types.end()) {
    reject(entry.tensor, describe(types));
  }
  entry.taken = true;
  return entry.tensor;
}

Tensor Module::take(std::string_view suffix, Types types, Shape shape) {
  Tensor tensor = take(suffix, types);
  if (!std::ranges::equal(tensor.shape, shape, fits)) reject(tensor, describe(shape));
  return tensor;
}

Tensor Module::take(std::string_view suffix, DType dtype, Shape shape) {
  return take(suffix, Types(&dtype, 1), shape);
}

Tensor Module::take_vector(std::string_view suffix, Types types, int64_t count) {
  Tensor tensor = take(suffix, types);
  const auto long_axes = std::ranges::count_if(tensor.shape, [](int64_t n) { return n != 1; });
  if (tensor.elements() != count || long_axes > 1) reject(tensor, describe({count}));
  return tensor;
}

void Module::adopt(std::string_view name, std::string_view suffix) {
  if (const Tensor* tensor = model_->tensors.find(name); tensor != nullptr && !has(suffix)) {
    entries_.push_back({std::string(suffix), *tensor, tensor});
  }
}

void Module::check_all_taken(std::string_view dialect) const {
  if (const auto left = std::ranges::find(entries_, false, &Entry::taken); left != entries_.end()) {
    fail("{}: unknown tensor in a {} module; running without it could give wrong results",
         left->tensor.name, dialect);
  }
}

}  // namespace sprat::checkpoint
