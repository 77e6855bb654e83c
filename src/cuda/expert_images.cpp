#include "cuda/expert_images.h"

#include <algorithm>
#include <array>

namespace sprat::cuda {
namespace {

std::vector<Segment> gate_and_up(const Expert& expert) {
  return Segment::split(std::array{*expert.gate, expert.up});
}

ImageSource alone(const Weight& weight, const std::vector<float>& bias) {
  return {Segment::split({&weight, 1}).front(), bias};
}

}  // namespace

bool interleaves(std::span<const Expert> experts) {
  return std::ranges::all_of(
      experts, [](const Expert& expert) { return expert.gate && gate_and_up(expert).size() == 1; });
}

ImageSource image_source(const Expert& expert, bool is_interleaved, int image) {
  const int down = image_count(expert.gate.has_value(), is_interleaved) - 1;
  if (image == down) return alone(expert.down, expert.down_bias);
  if (image < down - 1) return alone(*expert.gate, expert.gate_bias);
  if (!is_interleaved) return alone(expert.up, expert.up_bias);
  std::vector<float> bias = expert.gate_bias;
  bias.resize(expert.up.rows());
  bias.insert(bias.end(), expert.up_bias.begin(), expert.up_bias.end());
  return {gate_and_up(expert).front(), bias, RowOrder::Interleaved};
}

std::vector<std::unique_ptr<Stack>> stack_images(std::span<const Expert> experts,
                                                 bool is_interleaved, int image, const Gpu& gpu,
                                                 const PackContext& context) {
  struct Pile {
    std::vector<PackedImage> images;
    std::vector<int32_t> places;
  };
  std::vector<Pile> piles;
  for (size_t index = 0; index < experts.size(); ++index) {
    PackedImage packed =
        image_source(experts[index], is_interleaved, image).pack(*context.executor);
    auto pile =
        std::ranges::find(piles, packed.shape, [](const Pile& p) { return p.images[0].shape; });
    if (pile == piles.end()) pile = piles.insert(pile, {{}, std::vector(experts.size(), -1)});
    pile->places[index] = static_cast<int32_t>(pile->images.size());
    pile->images.push_back(std::move(packed));
  }
  if (piles.size() == 1) piles[0].places.clear();
  std::vector<std::unique_ptr<Stack>> stacks;
  stacks.reserve(piles.size());
  for (Pile& pile : piles) stacks.push_back(Stack::upload(gpu, pile.images, pile.places, context));
  return stacks;
}

}  // namespace sprat::cuda
