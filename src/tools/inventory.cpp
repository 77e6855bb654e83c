#include "tools/inventory.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "checkpoint/expert_layers.h"
#include "checkpoint/safetensors.h"
#include "core/text.h"

namespace sprat::tools {
namespace {

using checkpoint::leaf_of;
using checkpoint::parent_of;

constexpr int64_t kMostModelBytes = int64_t{1} << 50;

bool is_plain_matrix(const Tensor& tensor) {
  return tensor.name.ends_with(".weight") && is_activation_type(tensor.dtype) &&
         tensor.shape.size() == 2 && std::ranges::min(tensor.shape) >= 1 &&
         std::ranges::max(tensor.shape) <= checkpoint::kMaxExtent;
}

ExpertMatrices list_experts(const Catalog& catalog, const std::string& prefix) {
  ExpertMatrices layer{prefix, {}};
  for (auto& names : checkpoint::name_experts(catalog, prefix)) {
    std::array<Matrix, 3>& expert = layer.experts.emplace_back();
    for (size_t role = 0; role < names.size(); ++role) {
      if (names[role].empty()) continue;
      const Outline outline = catalog.outline(names[role]);
      expert[role] = {std::move(names[role]), outline};
    }
  }
  return layer;
}

void sort_out_tensors(Inventory& model, Faults faults) {
  const Catalog& catalog = *model.catalog;
  std::unordered_set<std::string_view> listed;
  size_t matrices = 0;
  const std::vector<std::string> prefixes = checkpoint::find_expert_layers(catalog.tensors());
  for (const std::string& prefix : prefixes) {
    faults.attempt([&] {
      model.expert_layers.push_back(list_experts(catalog, prefix));
      matrices += 3 * model.expert_layers.back().experts.size();
    });
    checkpoint::check_tensor_count(prefix, matrices);  // A small stack can declare very many.
  }
  model.for_each_matrix([&](const Matrix& matrix) { listed.insert(matrix.name); });

  const int64_t hidden = size_or(model.config()["hidden_size"], 0);
  const auto add_linear = [&](std::string_view name) {
    if (!listed.insert(name).second) return;
    const Outline outline = catalog.outline(name);
    model.linears.push_back(
        {std::string(name), outline, role_of(name, outline.rows, outline.columns, hidden)});
  };
  for (const std::string& name : catalog.modules()) add_linear(name);
  for (const std::string& name : catalog.host_tensors()) {
    if (is_plain_matrix(*catalog.tensors().find(name))) add_linear(parent_of(name));
  }
  std::ranges::sort(model.linears, checkpoint::natural_less, &Matrix::name);

  for (const std::string& name : catalog.host_tensors()) {
    const std::string_view leaf = leaf_of(name);
    const bool of_matrix = (leaf == "weight" || leaf == "bias") && listed.contains(parent_of(name));
    const bool of_stack =
        checkpoint::ExpertStack::is_member(leaf) &&
        std::ranges::binary_search(prefixes, parent_of(name), checkpoint::natural_less);
    if (!of_matrix && !of_stack) model.others.push_back(catalog.tensors().find(name));
  }
}

}  // namespace

std::vector<const Matrix*> ExpertMatrices::matrices() const {
  std::vector<const Matrix*> stored;
  for (const auto& expert : experts) {
    for (const Matrix& matrix : expert) {
      if (!matrix.name.empty()) stored.push_back(&matrix);
    }
  }
  return stored;
}

void Inventory::read(const checkpoint::Folder& folder, Faults faults) {
  config_files = checkpoint::ConfigFiles::read(folder);
  checkpoint::Recognition recognition = recognize(config_files);
  dialect = recognition.name();
  if (folder.has("adapter_config.json")) {
    faults.attempt([&] {
      fail("{}: found an adapter, which sprat does not apply; merge it into the weights",
           (folder.path() / "adapter_config.json").string());
    });
  }
  const size_t earlier_faults = faults.count();
  std::vector<Tensor> stored = read_model_tensors(folder, faults);
  tensors = std::ssize(stored);
  for (const Tensor& tensor : stored) {
    // Heads may claim any size, so the sum is held below overflow.
    bytes = std::min(bytes + tensor.nbytes(), kMostModelBytes);
  }
  if (bytes == kMostModelBytes) {
    fail("{}: found tensors of {} bytes or more in all, over the limit", folder.path().string(),
         bytes);
  }
  // Without a shard, every module that has a part in it would be reported too.
  if (faults.count() > earlier_faults) return;
  catalog = std::make_unique<const Catalog>(std::move(recognition), std::move(stored), faults);
  dialect = catalog->dialect();
  if (folder.is_on_disk()) {
    for (const Tensor& tensor : catalog->tensors().all()) {
      mappings.insert(static_cast<const checkpoint::MappedFile*>(tensor.owner.get()));
    }
  }
  sort_out_tensors(*this, faults);
}

}  // namespace sprat::tools
