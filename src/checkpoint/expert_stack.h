#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/module.h"
#include "sprat/weight.h"

namespace sprat::checkpoint {

enum class Projection : uint8_t { Gate, Up, Down };

/// What "<stack>.<expert>.<gate|up|down>_proj" refers to.
struct ExpertName {
  static std::optional<ExpertName> parse(std::string_view module);

  std::string_view stack;
  int64_t expert = 0;
  Projection projection = Projection::Gate;
};

/// Experts stored together, in `<stack>.gate_up_proj`, `<stack>.down_proj` and tensors whose names
/// add "_<suffix>" to those. One expert's share of them is an ordinary module to a dialect.
class ExpertStack {
 public:
  static constexpr int64_t kMaxExperts = 65536;

  /// The stack that a tensor is one of the matrices of, if any.
  static std::optional<std::string_view> name_for(const Tensor& tensor);

  ExpertStack(const Model& model, std::string_view name);

  int64_t experts() const { return experts_; }
  std::string module_name(int64_t expert, Projection projection) const;

  /// For gate and for up, this holds the rows of both.
  Module module(int64_t expert, Projection projection) const;

  /// The projection's own rows of what was read from `module`.
  Weight select(StoredWeight weight, Projection projection) const;
  std::vector<float> select(std::vector<float> bias, Projection projection) const;

 private:
  const Model* model_;
  std::string name_;
  int64_t experts_ = 0;
  bool transposed_ = false;
  bool interleaved_ = false;  ///< Gate and up take turns, row by row, instead of a half each.
};

}  // namespace sprat::checkpoint
