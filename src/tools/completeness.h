#pragma once

// Whether a model has all the parts that its config and its original have.

#include "tools/inventory.h"

namespace sprat::tools {

/// Throws unless the stored blocks are those that the config counts.
void check_blocks(const Inventory& model);

/// Whether the model takes its output head from its embedding, and so need not store it.
bool has_tied_head(const Inventory& model);

/// What of its original a model has to have. Producers drop tied heads, whole encoders, and the
/// draft layers that follow the model's own.
class ExpectedParts {
 public:
  explicit ExpectedParts(const Inventory& model);

  bool contains(const Matrix& matrix) const;
  bool contains(std::string_view name) const;

 private:
  std::string blocks_;
  bool tied_;
  bool has_encoder_;
};

/// Throws if only one of the two matrices has a bias, or their lengths differ.
void compare_biases(const Inventory& model, const Matrix& matrix, const Inventory& original,
                    const Matrix& twin);

/// Compares the presence and shape of the tensors that belong to no matrix, such as norms.
void compare_others(const Inventory& model, const Inventory& original, Faults faults);

}  // namespace sprat::tools
