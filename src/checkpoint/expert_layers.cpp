#include "checkpoint/expert_layers.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>

#include "checkpoint/expert_config.h"
#include "core/moe_checks.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace {

/// The name of each projection of each expert, by number; empty where none is stored.
using ExpertModules = std::map<int64_t, std::array<std::string, 3>>;

/// The projection that a tensor of an expert stored on its own belongs to.
std::optional<ExpertName> owner_of(const Tensor& tensor) {
  return ExpertName::parse(parent_of(tensor.name));
}

/// Input scales may go by other names than the weights, so only weights name a projection.
bool names_projection(const Catalog& catalog, const Tensor& tensor) {
  return leaf_of(tensor.name) == "weight" || catalog.is_quantized(parent_of(tensor.name));
}

/// Whether a tensor under `prefix` is an expert's, and not, say, the router's.
bool is_experts(std::string_view prefix, const Tensor& tensor) {
  const std::string_view rest = std::string_view(tensor.name).substr(prefix.size() + 1);
  return (!rest.empty() && rest.front() >= '0' && rest.front() <= '9') ||
         ExpertStack::is_member(rest);
}

ExpertModules find_modules(const Catalog& catalog, std::string_view prefix) {
  ExpertModules modules;
  if (ExpertStack::exists(catalog.tensors(), prefix)) {
    const ExpertStack stack(catalog.model(), prefix);
    for (int64_t expert = 0; expert < stack.experts(); ++expert) {
      for (const Projection projection : stack.projections()) {
        modules[expert][static_cast<int>(projection)] = stack.module_name(expert, projection);
      }
    }
  }
  const bool stacked = !modules.empty();
  for (const Tensor& tensor : catalog.tensors().starting_with(text("{}.", prefix))) {
    if (!is_experts(prefix, tensor)) continue;
    if (stacked && parent_of(tensor.name) == prefix) continue;
    const std::optional<ExpertName> owner = owner_of(tensor);
    if (stacked || !owner || owner->stack != prefix) {
      fail("{}: unknown tensor among {} experts; running without it could give wrong results",
           tensor.name, stacked ? "stacked" : "routed");
    }
    std::string& name = modules[owner->expert][static_cast<int>(owner->projection)];
    if (!names_projection(catalog, tensor)) continue;
    if (!name.empty() && name != parent_of(tensor.name)) {
      fail("{}: this projection is also stored as {}", parent_of(tensor.name), name);
    }
    name = parent_of(tensor.name);
  }
  return modules;
}

void check_complete(std::string_view prefix, const ExpertModules& modules, int64_t declared,
                    const Activation& activation) {
  constexpr std::string_view kRoles[] = {"gate", "up", "down"};
  const int64_t last = std::max(declared - 1, modules.rbegin()->first);
  for (int64_t expert = 0; expert <= last; ++expert) {
    const auto found = modules.find(expert);
    if (found == modules.end()) {
      fail("{}.{}: this expert is missing; needed experts 0 to {}", prefix, expert, last);
    }
    for (int role = activation.is_gated() ? 0 : 1; role < 3; ++role) {
      if (!found->second[role].empty()) continue;
      fail("{}.{}: the {} projection is missing; an expert with the {} activation needs it", prefix,
           expert, kRoles[role], to_string(activation.kind));
    }
  }
}

/// One projection of one expert.
struct Member {
  const Weight* weight;
  const std::vector<float>* bias;

  bool has_static_input() const {
    const InputFormat& input = weight->scheme().input;
    return input.is_quantized() && input.scaling == InputFormat::Scaling::Static;
  }
  bool is_biased() const {
    return std::ranges::any_of(*bias, [](float value) { return value != 0; });
  }
};

/// Some dialects take an absent input scale to mean dynamic scales, and a bias is always optional.
/// Only the same projection of the other experts shows that one has been lost.
void check_peers(const std::vector<Member>& peers) {
  const auto scaled = std::ranges::find_if(peers, &Member::has_static_input);
  const auto biased = std::ranges::find_if(peers, &Member::is_biased);
  for (const Member& peer : peers) {
    const Scheme& scheme = peer.weight->scheme();
    if (scaled != peers.end() && !peer.has_static_input() &&
        scheme.code == scaled->weight->scheme().code &&
        scheme.input.type == scaled->weight->scheme().input.type) {
      fail("{}: the static input scale is missing, though {} has one", peer.weight->name(),
           scaled->weight->name());
    }
    if (biased != peers.end() && peer.bias->empty()) {
      fail("{}: the bias is missing, though {} has one", peer.weight->name(),
           biased->weight->name());
    }
  }
}

void check_alike(const std::vector<Expert>& experts) {
  std::array<std::vector<Member>, 3> roles;
  for (const Expert& expert : experts) {
    if (expert.gate) roles[0].push_back({&*expert.gate, &expert.gate_bias});
    roles[1].push_back({&expert.up, &expert.up_bias});
    roles[2].push_back({&expert.down, &expert.down_bias});
  }
  for (const std::vector<Member>& peers : roles) check_peers(peers);
}

}  // namespace

std::vector<std::string> find_expert_layers(const TensorTable& tensors) {
  std::set<std::string_view> prefixes;
  for (const Tensor& tensor : tensors.all()) {
    if (const auto stack = ExpertStack::name_for(tensor)) {
      if (ExpertStack::exists(tensors, *stack)) prefixes.insert(*stack);
    } else if (const auto owner = owner_of(tensor)) {
      // Any list of small networks has such names, and shared experts are not routed.
      const std::string_view list = leaf_of(owner->stack);
      if (list.ends_with("experts") && !list.starts_with("share")) prefixes.insert(owner->stack);
    }
  }
  std::vector<std::string> sorted(prefixes.begin(), prefixes.end());
  std::ranges::sort(sorted, natural_less);
  return sorted;
}

std::vector<std::array<std::string, 3>> name_experts(const Catalog& catalog,
                                                     std::string_view prefix) {
  std::vector<std::array<std::string, 3>> experts;
  for (auto& [number, names] : find_modules(catalog, prefix)) experts.push_back(std::move(names));
  return experts;
}

Activation check_expert_layer(const Catalog& catalog, std::string_view prefix) {
  const Json& config = catalog.model().config;
  const Activation activation = expert_activation(config);
  check_complete(prefix, find_modules(catalog, prefix), declared_experts(config), activation);
  return activation;
}

ExpertLayer read_expert_layer(const Catalog& catalog, std::string_view prefix) {
  ExpertLayer layer{
      {}, check_expert_layer(catalog, prefix), weighs_expert_inputs(catalog.model().config)};
  for (const auto& [gate, up, down] : name_experts(catalog, prefix)) {
    Expert& expert = layer.experts.emplace_back(Expert{std::nullopt,
                                                       catalog.weight(up),
                                                       catalog.weight(down),
                                                       {},
                                                       catalog.bias(up),
                                                       catalog.bias(down)});
    if (gate.empty()) continue;
    expert.gate = catalog.weight(gate);
    expert.gate_bias = catalog.bias(gate);
  }
  check_experts(layer.experts, layer.activation);
  check_alike(layer.experts);
  return layer;
}

ExpertContents list_expert_layer(const Catalog& catalog, std::string_view prefix) {
  ExpertContents contents;
  for (const auto& [number, names] : find_modules(catalog, prefix)) {
    for (const std::string& name : names) {
      if (catalog.is_quantized(name)) contents.modules.push_back(name);
    }
  }
  for (const Tensor& tensor : catalog.tensors().starting_with(text("{}.", prefix))) {
    if (is_experts(prefix, tensor) &&
        std::ranges::binary_search(catalog.host_tensors(), tensor.name, natural_less)) {
      contents.unquantized_tensors.push_back(tensor.name);
    }
  }
  std::ranges::sort(contents.modules, natural_less);
  std::ranges::sort(contents.unquantized_tensors, natural_less);
  return contents;
}

}  // namespace sprat::checkpoint
