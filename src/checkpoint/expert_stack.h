#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/module.h"
#include "sprat/weight.h"

namespace sprat::checkpoint {

enum class Projection : uint8_t { Gate, Up, Down };

/// What "<stack>.<expert>.<gate|up|down>_proj" or "<stack>.<expert>.<w1|w3|w2>" refers to.
struct ExpertName {
  static std::optional<ExpertName> parse(std::string_view module);

  std::string_view stack;
  int64_t expert = 0;
  Projection projection = Projection::Gate;
};

/// Granite MoE calls its two stacks `input_linear.weight` and `output_linear.weight`. They get the
/// names that transformers gives them, `experts.gate_up_proj` and `experts.down_proj`.
std::vector<Tensor> with_usual_stack_names(std::vector<Tensor> tensors);

/// Experts stored together, in `<stack>.gate_up_proj`, `<stack>.down_proj` and tensors whose names
/// add "_<suffix>" to those. Ungated experts have `<stack>.up_proj` instead of the first. One
/// expert's share of them is an ordinary module to a dialect.
class ExpertStack {
 public:
  static constexpr int64_t kMaxExperts = 65536;

  /// The stack that a tensor is one of the matrices of, if any.
  static std::optional<std::string_view> name_for(const Tensor& tensor);

  /// Whether experts are stacked under this name.
  static bool exists(const TensorTable& tensors, std::string_view name);
  /// Whether a tensor called "<stack>.<leaf>" would be part of the stack.
  static bool is_member(std::string_view leaf);

  ExpertStack(const Model& model, std::string_view name);

  int64_t experts() const { return experts_; }
  bool is_transposed() const { return transposed_; }
  std::span<const Projection> projections() const;
  bool has(const ExpertName& part) const;
  std::string module_name(int64_t expert, Projection projection) const;

  /// How many projections `module` holds the rows of.
  int64_t parts_with(Projection projection) const {
    return gated_ && projection != Projection::Down ? 2 : 1;
  }

  /// For gate and for up, this holds the rows of both.
  Module module(int64_t expert, Projection projection) const;

  /// The projection's own rows of what was read from `module`.
  Weight select(StoredWeight weight, Projection projection) const;
  std::vector<float> select(std::vector<float> bias, Projection projection) const;

 private:
  const Model* model_;
  std::string name_;
  int64_t experts_ = 0;
  bool gated_ = true;
  bool transposed_ = false;
  bool interleaved_ = false;  ///< Gate and up take turns, row by row, instead of a half each.
};

}  // namespace sprat::checkpoint
