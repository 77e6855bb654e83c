#pragma once

#include <array>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/catalog.h"
#include "checkpoint/folder.h"
#include "checkpoint/mapped_file.h"
#include "tools/names.h"

namespace sprat::tools {

using checkpoint::Catalog;
using checkpoint::Faults;
using checkpoint::Json;
using checkpoint::Outline;

/// A module with a weight that `Catalog::weight` reads, quantized or not.
struct Matrix {
  std::string name;
  Outline outline;
  Role role = Role::Linear;
};

struct ExpertMatrices {
  /// Those that are stored.
  std::vector<const Matrix*> matrices() const;

  std::string prefix;
  /// Gate, up and down of each expert. One that is not stored has no name.
  std::vector<std::array<Matrix, 3>> experts;
};

/// A size from the config that only guides a tool. Some models list one for each layer.
inline int64_t size_or(const Json& size, int64_t fallback) {
  return size.is_list() || size.is_object() ? fallback : size.integer(fallback);
}

/// A model as the tools go through it: each stored tensor belongs to one matrix, or is a cache
/// scale, or is among the `others`.
struct Inventory {
  /// Fills in as much as can be read. Only with `Faults` that take notes may `catalog` stay null.
  void read(const checkpoint::Folder& folder, Faults faults = {});

  const Json& config() const { return catalog->model().config; }

  /// Calls `visit` with every matrix, the experts' last.
  template <class Visitor>
  void for_each_matrix(const Visitor& visit) const {
    for (const Matrix& matrix : linears) visit(matrix);
    for (const ExpertMatrices& layer : expert_layers) {
      for (const Matrix* matrix : layer.matrices()) visit(*matrix);
    }
  }

  std::string dialect;
  checkpoint::ConfigFiles config_files;
  int64_t tensors = 0;
  int64_t bytes = 0;
  std::unique_ptr<const Catalog> catalog;
  std::vector<Matrix> linears;  ///< All but the routed experts', in natural order.
  std::vector<ExpertMatrices> expert_layers;
  std::vector<const Tensor*> others;
  std::set<const checkpoint::MappedFile*> mappings;  ///< Kept alive by the catalog's tensors.
};

/// Runs `search` with `Faults` that take notes, and returns them with whatever stopped it.
template <class Search>
std::vector<std::string> faults_found_by(const Search& search) {
  std::vector<std::string> notes;
  try {
    search(Faults(notes));
  } catch (const Error& error) {
    notes.emplace_back(error.what());
  }
  // One cause can stop several steps.
  std::set<std::string> seen;
  std::erase_if(notes, [&](const std::string& note) { return !seen.insert(note).second; });
  return notes;
}

}  // namespace sprat::tools
