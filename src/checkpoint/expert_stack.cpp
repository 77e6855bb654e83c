#include "checkpoint/expert_stack.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "checkpoint/code_sources.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace {

constexpr std::string_view kProjections[] = {"gate_proj", "up_proj", "down_proj"};
constexpr std::string_view kNumberedProjections[] = {"w1", "w3", "w2"};
constexpr std::string_view kUp = "up_proj";
constexpr std::string_view kGateUp = "gate_up_proj";
constexpr std::string_view kDown = "down_proj";

bool has_matrices(const TensorTable& tensors, std::string_view stack, std::string_view leaf) {
  return std::ranges::any_of(
      tensors.of_module(text("{}.{}", stack, leaf)),
      [&](const Tensor& tensor) { return ExpertStack::name_for(tensor) == stack; });
}

/// The tensor with a projection's codes: the one with its bare name, or else its largest.
const Tensor& codes_of(const TensorTable& tensors, std::string_view stack, std::string_view leaf) {
  const std::string name = text("{}.{}", stack, leaf);
  const std::span<const Tensor> found = tensors.of_module(name);
  if (found.empty()) fail("{} is missing from these stacked experts", name);
  const Tensor& codes = found.front().name == name
                            ? found.front()
                            : *std::ranges::max_element(found, {}, &Tensor::elements);
  if (codes.shape.size() < 3 || codes.shape[0] < 1 || codes.shape[0] > ExpertStack::kMaxExperts) {
    reject(codes, text("a matrix for each of 1 to {} experts", ExpertStack::kMaxExperts));
  }
  return codes;
}

/// One expert's part of a tensor. A lone value serves every expert.
Tensor share_of(Tensor tensor, int64_t expert, int64_t experts) {
  if (tensor.elements() == 1) return tensor;
  if (tensor.shape[0] != experts) reject(tensor, text("a first axis of {} experts", experts));
  tensor.shape.erase(tensor.shape.begin());
  if (tensor.data != nullptr) tensor.data += expert * tensor.nbytes();
  tensor.name += text("[{}]", expert);
  return tensor;
}

std::vector<float> alternate(const std::vector<float>& values, size_t first) {
  std::vector<float> kept;
  for (size_t i = first; i < values.size(); i += 2) kept.push_back(values[i]);
  return kept;
}

}  // namespace

std::vector<Tensor> with_usual_stack_names(std::vector<Tensor> tensors) {
  constexpr std::pair<std::string_view, std::string_view> kLeaves[] = {
      {".block_sparse_moe.input_linear.weight", kGateUp},
      {".block_sparse_moe.output_linear.weight", kDown}};
  for (Tensor& tensor : tensors) {
    for (const auto& [ending, leaf] : kLeaves) {
      if (tensor.shape.size() != 3 || !tensor.name.ends_with(ending)) continue;
      tensor.name = text("{}.experts.{}", parent_of(parent_of(tensor.name)), leaf);
    }
  }
  return tensors;
}

std::optional<ExpertName> ExpertName::parse(std::string_view module) {
  for (int projection = 0; projection < std::ssize(kProjections); ++projection) {
    const std::string_view leaf = leaf_of(module);
    if (leaf != kProjections[projection] && leaf != kNumberedProjections[projection]) continue;
    const std::string_view number = leaf_of(parent_of(module));
    int64_t expert = -1;
    std::from_chars(number.data(), number.data() + number.size(), expert);
    if (expert < 0 || std::to_string(expert) != number) break;
    return ExpertName{parent_of(parent_of(module)), expert, static_cast<Projection>(projection)};
  }
  return std::nullopt;
}

std::optional<std::string_view> ExpertStack::name_for(const Tensor& tensor) {
  if (tensor.shape.size() < 3 || !is_member(leaf_of(tensor.name))) return std::nullopt;
  return parent_of(tensor.name);
}

bool ExpertStack::exists(const TensorTable& tensors, std::string_view name) {
  return has_matrices(tensors, name, kGateUp) || has_matrices(tensors, name, kUp);
}

bool ExpertStack::is_member(std::string_view leaf) {
  return leaf.starts_with(kGateUp) || leaf.starts_with(kUp) || leaf.starts_with(kDown);
}

ExpertStack::ExpertStack(const Model& model, std::string_view name) : model_(&model), name_(name) {
  gated_ = has_matrices(model.tensors, name, kGateUp) || !has_matrices(model.tensors, name, kUp);
  if (!gated_) {
    // Here shapes cannot tell, and nothing that stores these transposes them.
    experts_ = codes_of(model.tensors, name, kUp).shape[0];
    codes_of(model.tensors, name, kDown);
    return;
  }
  const Tensor& gate_up = codes_of(model.tensors, name, kGateUp);
  const Tensor& down = codes_of(model.tensors, name, kDown);
  experts_ = gate_up.shape[0];
  // One shape cannot tell, but the pair can: [2I, H] and [H, I], or else [H, 2I] and [I, H].
  // Packing the inputs only widens the difference.
  transposed_ = gate_up.shape[1] <= down.shape[2];
  interleaved_ =
      gate_up.name.ends_with("_blocks") || model.config["model_type"].keyword() == "gpt_oss";
  if (gate_up.shape[transposed_ ? 2 : 1] % 2 != 0) reject(gate_up, "as many gate rows as up rows");
}

std::span<const Projection> ExpertStack::projections() const {
  static constexpr Projection kAll[] = {Projection::Gate, Projection::Up, Projection::Down};
  return std::span(kAll).subspan(gated_ ? 0 : 1);
}

bool ExpertStack::has(const ExpertName& part) const {
  return part.expert < experts_ && (gated_ || part.projection != Projection::Gate);
}

std::string ExpertStack::module_name(int64_t expert, Projection projection) const {
  return text("{}.{}.{}", name_, expert, kProjections[static_cast<int>(projection)]);
}

Module ExpertStack::module(int64_t expert, Projection projection) const {
  const std::string_view first = gated_ ? kGateUp : kUp;
  std::string name = text("{}.{}", name_, projection == Projection::Down ? kDown : first);
  std::vector<Module::Entry> entries;
  for (const Tensor& tensor : model_->tensors.starting_with(name)) {
    entries.push_back({tensor.name == name ? "weight" : tensor.name.substr(name.size() + 1),
                       share_of(tensor, expert, experts_), &tensor});
  }
  return {*model_, std::move(name), std::move(entries), transposed_};
}

Weight ExpertStack::select(StoredWeight weight, Projection projection) const {
  if (parts_with(projection) == 1) return Weight(std::move(weight));
  const int64_t side = projection == Projection::Gate ? 0 : 1;
  const int64_t rows = weight.rows / 2;
  if (!interleaved_) {
    const Range columns{0, weight.columns};
    return Weight(std::move(weight)).slice({side * rows, (side + 1) * rows}, columns);
  }
  int64_t& block_rows = weight.scheme.block_rows;
  if (block_rows == 1) {
    weight.scales.offset += side * weight.scales.block_stride;
    weight.scales.block_stride *= 2;
  } else if (block_rows % 2 == 0) {
    block_rows /= 2;
  } else {
    fail("{}: found scale blocks of {} interleaved rows, needed an even number", weight.name,
         block_rows);
  }
  weight.rows = rows;
  weight.nbytes /= 2;
  weight.codes = alternate_rows(weight.codes, side, unpacked_bytes(weight.scheme.code));
  if (weight.zeros) weight.zeros = alternate_rows(weight.zeros, side, 1);
  // More than one global scale means one for gate, spread over the first half, and one for up.
  if (weight.row_scales.size() > 1) weight.row_scales = {weight.row_scales[side * rows]};
  return Weight(std::move(weight));
}

std::vector<float> ExpertStack::select(std::vector<float> bias, Projection projection) const {
  if (parts_with(projection) == 1) return bias;
  const int64_t side = projection == Projection::Gate ? 0 : 1;
  if (interleaved_) return alternate(bias, side);
  const int64_t rows = std::ssize(bias) / 2;
  return {bias.begin() + side * rows, bias.begin() + (side + 1) * rows};
}

}  // namespace sprat::checkpoint
