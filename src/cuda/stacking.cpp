#include "cuda/stacking.h"

#include <algorithm>

#include "core/packed_segment.h"
#include "cuda/upload.h"

namespace sprat::cuda {
namespace {

/// Images of one shape.
struct Pile {
  PackedShape shape;
  std::vector<Packer*> packers{};
  std::vector<int32_t> places{};  ///< As `Places::of_expert`, or empty.

  size_t image_bytes() const { return packers.size() * shape.stride(); }
  size_t bytes() const { return image_bytes() + std::span(places).size_bytes(); }
};

std::vector<Pile> piles_of(std::span<const std::unique_ptr<Packer>> packers) {
  std::vector<Pile> piles;
  for (size_t index = 0; index < packers.size(); ++index) {
    const PackedShape& shape = packers[index]->shape();
    auto pile = std::ranges::find(piles, shape, &Pile::shape);
    if (pile == piles.end())
      pile = piles.insert(pile, {shape, {}, std::vector(packers.size(), -1)});
    pile->places[index] = static_cast<int32_t>(pile->packers.size());
    pile->packers.push_back(packers[index].get());
  }
  if (piles.size() == 1) piles[0].places.clear();
  return piles;
}

/// Null if some of its packers had to widen their scales, and so no longer belong in it.
std::unique_ptr<Stack> stack_of(const Pile& pile, const Gpu& gpu, const PackContext& context) {
  if (!pile.packers.front()->has_values()) {
    const DeviceGuard guard(gpu.index);
    return std::make_unique<Stack>(gpu, pile.shape, nullptr, pile.bytes());
  }
  std::shared_ptr<void> memory = allocate_packed(context, pile.bytes(), Device::cuda(gpu.index));
  const DeviceGuard guard(gpu.index);
  auto* images = static_cast<std::byte*>(memory.get());
  Places places{nullptr, static_cast<int64_t>(pile.shape.stride())};
  if (!pile.places.empty()) {
    std::byte* table = images + pile.image_bytes();
    check(cudaMemcpyAsync(table, pile.places.data(), std::span(pile.places).size_bytes(),
                          cudaMemcpyHostToDevice, static_cast<cudaStream_t>(context.stream)),
          "upload a weight");
    places.of_expert = reinterpret_cast<const int32_t*>(table);
  }
  std::vector<Upload> uploads;
  uploads.reserve(pile.packers.size());
  for (const Packer* packer : pile.packers) {
    uploads.push_back({packer, images + uploads.size() * pile.shape.stride()});
  }
  const std::vector<size_t> inexact = upload(uploads, context);
  for (const size_t index : inexact) pile.packers[index]->widen_scales();
  if (!inexact.empty()) return nullptr;
  return std::make_unique<Stack>(gpu, pile.shape, std::move(memory), pile.bytes(), places);
}

}  // namespace

std::vector<std::unique_ptr<Stack>> stack_images(size_t count,
                                                 const std::function<ImageSource(size_t)>& source,
                                                 const Gpu& gpu, const PackContext& context) {
  std::vector<std::unique_ptr<Packer>> packers(count);
  context.executor->run(static_cast<int64_t>(count), [&](int64_t index) {
    packers[index] = std::make_unique<Packer>(source(index));
  });
  // Wide scales hold anything, so the second round is the last.
  while (true) {
    std::vector<std::unique_ptr<Stack>> stacks;
    for (const Pile& pile : piles_of(packers)) stacks.push_back(stack_of(pile, gpu, context));
    if (std::ranges::all_of(stacks, [](const auto& stack) { return stack != nullptr; }))
      return stacks;
  }
}

}  // namespace sprat::cuda
