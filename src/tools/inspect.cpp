#include "sprat/inspect.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "checkpoint/expert_layers.h"
#include "core/arithmetic.h"
#include "core/text.h"
#include "tools/inventory.h"
#include "tools/layer_preview.h"

namespace sprat {
namespace tools {
namespace {

/// Each is built once without its weights, which takes up to milliseconds.
constexpr size_t kMostGroups = 4096;

/// "3" or "{0-2,5}".
std::string as_ranges(const std::set<int64_t>& numbers) {
  std::string ranges;
  for (const int64_t number : numbers) {
    if (!numbers.contains(number - 1)) {
      ranges += text("{}{}", ranges.empty() ? "" : ",", number);
    } else if (number == *numbers.rbegin() || !numbers.contains(number + 1)) {
      ranges += text("-{}", number);
    }
  }
  return numbers.size() == 1 ? ranges : text("{{{}}}", ranges);
}

/// Gathers matrices into `LayerGroup`s, in the order that they first appear.
class Grouping {
 public:
  struct Group {
    LayerGroup summary;
    const Matrix* first;
    std::vector<std::set<int64_t>> numbers{};  ///< Those seen in each part of the name.
    std::optional<Preview> preview{};
  };

  /// Returns the number of the matrix's group.
  size_t add(const Matrix& matrix) {
    const Outline& outline = matrix.outline;
    std::string pattern = without_numbers(matrix.name);
    std::vector<size_t>& candidates = by_pattern_[pattern];
    auto found = std::ranges::find_if(
        candidates, [&](size_t index) { return groups_[index].first->outline == outline; });
    if (found == candidates.end()) {
      if (groups_.size() == kMostGroups) {
        fail("{}: found more kinds of layer than the {} that can be listed", matrix.name,
             kMostGroups);
      }
      found = candidates.insert(found, groups_.size());
      groups_.push_back(
          {{std::move(pattern), 0, outline.scheme, outline.rows, outline.columns, 0, {}}, &matrix});
    }
    Group& group = groups_[*found];
    ++group.summary.count;
    group.summary.bytes += outline.nbytes;
    const std::vector<std::string_view> parts = parts_of(matrix.name);
    group.numbers.resize(parts.size());
    for (size_t part = 0; part < parts.size(); ++part) {
      if (!is_number(parts[part])) continue;
      int64_t number = 0;
      std::from_chars(parts[part].data(), parts[part].data() + parts[part].size(), number);
      group.numbers[part].insert(number);
    }
    return *found;
  }

  Group& operator[](size_t index) { return groups_[index]; }

  std::vector<LayerGroup> summaries() const {
    std::vector<LayerGroup> summaries;
    for (const Group& group : groups_) {
      LayerGroup& summary = summaries.emplace_back(group.summary);
      if (group.preview) summary.kernels = group.preview->kernels;
      if (summary.count == 1 || by_pattern_.at(summary.pattern).size() > 1) {
        summary.pattern = with_numbers(group);
      }
    }
    return summaries;
  }

 private:
  static std::string with_numbers(const Group& group) {
    std::string pattern;
    const std::vector<std::string_view> parts = parts_of(group.first->name);
    for (size_t part = 0; part < parts.size(); ++part) {
      const std::set<int64_t>& numbers = group.numbers[part];
      pattern += part == 0 ? "" : ".";
      pattern += numbers.size() < 2 ? std::string(parts[part]) : as_ranges(numbers);
    }
    return pattern;
  }

  std::vector<Group> groups_;
  std::unordered_map<std::string, std::vector<size_t>> by_pattern_;
};

class Inspector {
 public:
  Inspector(const Inventory& model, const InspectOptions& options, Faults faults)
      : model_(model), options_(options), faults_(faults) {}

  void describe(Inspection& result) {
    result.model_type = model_.config()["model_type"].keyword();
    faults_.attempt([&] { check_heads(); });
    for (const Matrix& matrix : model_.linears) add_linear(matrix);
    add_tied_head();
    for (const ExpertMatrices& layer : model_.expert_layers) add_experts(layer);
    for (const Tensor* tensor : model_.others) memory_.other += tensor->nbytes();
    result.groups = groups_.summaries();
    result.memory = memory_;
  }

 private:
  void check_heads() const {
    const Json heads = model_.config()["num_attention_heads"];
    if (size_or(heads, 0) % options_.tensor_parallel != 0) {
      heads.reject(text("a multiple of the tensor parallel size, {}", options_.tensor_parallel));
    }
  }

  void add_linear(const Matrix& matrix) {
    Grouping::Group& group = groups_[groups_.add(matrix)];
    if (matrix.role == Role::Table) {
      // Engines cut the vocabulary between the ranks.
      memory_.other += ceil_div(matrix.outline.nbytes, options_.tensor_parallel);
      return;
    }
    if (matrix.role == Role::Router && is_plain(matrix.outline.scheme.code)) {
      memory_.other += matrix.outline.nbytes;  // The host multiplies by it.
      return;
    }
    if (!group.preview) {
      group.preview.emplace();
      faults_.attempt([&] { group.preview = preview_linear(matrix, model_.config(), options_); });
    }
    memory_.linear += group.preview->bytes;
  }

  /// A head that shares the embedding's values is not stored, and is packed all the same.
  void add_tied_head() {
    const std::vector<Matrix>& linears = model_.linears;
    if (std::ranges::count(linears, Role::Head, &Matrix::role) != 0) return;
    const int64_t vocabulary = size_or(model_.config()["vocab_size"], 0);
    const auto embedding = std::ranges::find_if(linears, [&](const Matrix& matrix) {
      return matrix.role == Role::Table && matrix.outline.rows == vocabulary;
    });
    if (embedding == linears.end()) return;
    const Matrix head{"lm_head", embedding->outline, Role::Head};
    memory_.linear += preview_linear(head, model_.config(), options_).bytes;
  }

  void add_experts(const ExpertMatrices& layer) {
    std::vector<size_t> members;
    for (const Matrix* matrix : layer.matrices()) members.push_back(groups_.add(*matrix));
    faults_.attempt([&] {
      const Activation activation = checkpoint::check_expert_layer(*model_.catalog, layer.prefix);
      auto known = expert_previews_.find(members);
      if (known == expert_previews_.end()) {
        known = expert_previews_.emplace_hint(
            known, members, preview_experts(layer, activation, model_.config(), options_));
      }
      memory_.experts += known->second.bytes;
      for (const size_t member : members) {
        if (!groups_[member].preview) groups_[member].preview = known->second;
      }
    });
  }

  const Inventory& model_;
  const InspectOptions& options_;
  Faults faults_;
  Grouping groups_;
  /// By the groups of a layer's matrices, which most layers have in common.
  std::map<std::vector<size_t>, Preview> expert_previews_;
  RankMemory memory_;
};

Inspection inspect_folder(const checkpoint::Folder& folder, const InspectOptions& options) {
  const auto [fewer, more] = std::minmax(options.tensor_parallel, options.expert_parallel);
  if (fewer < 1 || more % fewer != 0) {
    fail("found tensor and expert parallel sizes of {} and {}, needed one to divide the other",
         options.tensor_parallel, options.expert_parallel);
  }
  kernel_path(options.device);  // A device that cannot be used is no fault of the model.
  Inspection result;
  Inventory model;
  result.refusals = faults_found_by([&](Faults faults) {
    model.read(folder, faults);
    if (model.catalog) Inspector(model, options, faults).describe(result);
  });
  result.dialect = model.dialect;
  result.tensors = model.tensors;
  result.bytes = model.bytes;
  result.ranks = more;
  return result;
}

}  // namespace
}  // namespace tools

Inspection inspect(const std::filesystem::path& folder, const InspectOptions& options) {
  return tools::inspect_folder(checkpoint::Folder(folder), options);
}

Inspection inspect_heads(const std::filesystem::path& name, FileHeads files,
                         const InspectOptions& options) {
  return tools::inspect_folder(checkpoint::Folder(name, std::move(files)), options);
}

}  // namespace sprat
