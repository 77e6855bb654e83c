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

}  // namespace sprat::cuda
