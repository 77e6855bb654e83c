#include "sprat/checkpoint.h"

#include <algorithm>
#include <set>
#include <utility>

#include "checkpoint/catalog.h"
#include "checkpoint/expert_layers.h"
#include "checkpoint/mapped_file.h"
#include "checkpoint/recognition.h"
#include "checkpoint/safetensors.h"
#include "core/text.h"

namespace sprat {

using checkpoint::ConfigFiles;
using checkpoint::Recognition;
using Mappings = std::set<std::shared_ptr<const checkpoint::MappedFile>>;

struct Checkpoint::State {
  State(std::string_view config_text, Recognition recognition, std::vector<Tensor> tensors)
      : catalog(std::move(recognition), std::move(tensors)),
        dialect(catalog.dialect()),
        expert_layers(checkpoint::find_expert_layers(catalog.tensors())) {
    constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
    config =
        config_text.substr(config_text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
  }

  void check_expert_layer(std::string_view prefix) const {
    if (std::ranges::binary_search(expert_layers, prefix, checkpoint::natural_less)) return;
    fail("{}: the checkpoint has no routed experts under this name; {}", prefix,
         expert_layers.empty() ? "it has none at all" : "its first are " + expert_layers.front());
  }

  checkpoint::Catalog catalog;
  std::string dialect;
  std::vector<std::string> expert_layers;
  std::string config;
  Mappings mappings;
};

Checkpoint::Checkpoint(const std::filesystem::path& folder) {
  const checkpoint::Folder source(folder);
  const ConfigFiles files = ConfigFiles::read(source);
  // The format comes first: if it cannot run, there is no point in mending the files.
  Recognition recognition = recognize(files);
  std::vector<Tensor> tensors = checkpoint::read_model_tensors(source);
  Mappings mappings;
  for (const Tensor& tensor : tensors) {
    mappings.insert(std::static_pointer_cast<const checkpoint::MappedFile>(tensor.owner));
  }
  auto state = std::make_shared<State>(files.config, std::move(recognition), std::move(tensors));
  state->mappings = std::move(mappings);
  state_ = std::move(state);
}

Checkpoint::Checkpoint(std::string_view config, std::vector<Tensor> tensors,
                       std::map<std::string, std::string> side_files) {
  for (const Tensor& tensor : tensors) {
    if (tensor.data == nullptr && checkpoint::is_valid_shape(tensor.shape) &&
        tensor.elements() > 0) {
      fail("{}: the tensor has no data", tensor.name);
    }
  }
  state_ = std::make_shared<const State>(
      config, recognize(ConfigFiles{std::string(config), std::move(side_files)}),
      std::move(tensors));
}

std::string Checkpoint::dialect_of(const std::filesystem::path& folder) {
  return std::string(recognize(ConfigFiles::read(checkpoint::Folder(folder))).name());
}

const std::string& Checkpoint::dialect() const { return state_->dialect; }

const std::string& Checkpoint::config() const { return state_->config; }

const std::vector<std::string>& Checkpoint::modules() const { return state_->catalog.modules(); }

Weight Checkpoint::weight(std::string_view module) const { return state_->catalog.weight(module); }

std::vector<float> Checkpoint::bias(std::string_view module) const {
  return state_->catalog.bias(module);
}

const std::vector<std::string>& Checkpoint::expert_layers() const { return state_->expert_layers; }

ExpertLayer Checkpoint::experts(std::string_view prefix) const {
  state_->check_expert_layer(prefix);
  return read_expert_layer(state_->catalog, prefix);
}

ExpertContents Checkpoint::expert_contents(std::string_view prefix) const {
  state_->check_expert_layer(prefix);
  return list_expert_layer(state_->catalog, prefix);
}

std::optional<KvScales> Checkpoint::kv_scales(std::string_view attention) const {
  return state_->catalog.kv_scales(attention);
}

const std::vector<std::string>& Checkpoint::unquantized_tensors() const {
  return state_->catalog.host_tensors();
}

Tensor Checkpoint::tensor(std::string_view name) const {
  const Tensor* found = state_->catalog.tensors().find(name);
  if (found == nullptr) fail("{}: the checkpoint has no tensor of this name", name);
  return *found;
}

void Checkpoint::release_pages() const {
  for (const auto& mapping : state_->mappings) mapping->release_pages();
}

}  // namespace sprat
