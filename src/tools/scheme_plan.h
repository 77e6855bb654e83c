#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "sprat/quantize_model.h"
#include "tools/inventory.h"

namespace sprat::tools {

/// What becomes of one matrix.
struct Choice {
  std::optional<Scheme> scheme;  ///< Nothing leaves it as it is stored.
  std::string_view reason;

  bool quantizes() const { return scheme && !is_plain(scheme->code); }
};

/// `parse_scheme`, which also takes "bf16".
Scheme parse_target(std::string_view name);

/// The scheme of every matrix of a model.
class SchemePlan {
 public:
  /// Throws for an override that matches nothing, and for a matrix that cannot take its scheme.
  SchemePlan(const Inventory& model, const QuantizeOptions& options);

  const Choice& operator[](const Matrix& matrix) const { return choices_.at(&matrix); }
  const Scheme& usual() const { return usual_; }
  std::vector<SchemeCount> counts() const;

 private:
  Choice choose(const Matrix& matrix, std::vector<bool>& matched) const;

  const Inventory& model_;
  const QuantizeOptions& options_;
  Scheme usual_;
  std::vector<Scheme> overrides_;
  std::unordered_map<const Matrix*, Choice> choices_;
};

}  // namespace sprat::tools
