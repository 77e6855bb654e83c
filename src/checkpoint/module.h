#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/tensor_table.h"

namespace sprat::checkpoint {

/// What every module of a checkpoint shares.
struct Model {
  TensorTable tensors;
  Json config;  ///< The language model's part of config.json.
};

using Types = std::span<const DType>;
inline constexpr DType kFloats[] = {DType::F32, DType::F16, DType::BF16};

/// Extents, where `kAny` stands for any of 1 to `kMaxExtent`.
using Shape = std::initializer_list<int64_t>;
inline constexpr int64_t kAny = -1;
inline constexpr int64_t kMaxExtent = int64_t{1} << 24;

/// The tensors of one module, by the suffix of their names. A dialect takes each one that it
/// understands, and any that is left over is an error.
class Module {
 public:
  struct Entry {
    std::string suffix;
    Tensor tensor;
    const Tensor* stored = nullptr;  ///< What `tensor` is all or part of.
    bool taken = false;
  };

  Module(const Model& model, std::string name, std::vector<Entry> entries, bool transposed = false);

  const Model& model() const { return *model_; }
  const std::string& name() const { return name_; }
  /// Whether matrices are stored [inputs, outputs], as some stacked experts are.
  bool is_transposed() const { return transposed_; }

  bool has(std::string_view suffix) const;
  bool has(std::string_view suffix, DType dtype) const;
  /// The first of these spellings that is stored, or else the first.
  std::string_view spelling(std::initializer_list<std::string_view> suffixes) const;

  /// Each of these throws if the tensor is missing, or differs from what is asked for.
  const Tensor& peek(std::string_view suffix) const;
  Tensor take(std::string_view suffix, Types types);
  Tensor take(std::string_view suffix, Types types, Shape shape);
  Tensor take(std::string_view suffix, DType dtype, Shape shape);
  /// `count` values along one axis: [count], [count, 1] or [1, count], or [] for one.
  Tensor take_vector(std::string_view suffix, Types types, int64_t count);

  /// Adds a tensor that is stored under another module's name, if it exists.
  void adopt(std::string_view name, std::string_view suffix);

  /// Throws if a tensor has not been taken.
  void check_all_taken(std::string_view dialect) const;
  std::span<const Entry> entries() const { return entries_; }

 private:
  size_t index_of(std::string_view suffix) const;

  const Model* model_;
  std::string name_;
  std::vector<Entry> entries_;
  bool transposed_;
};

/// Throws "<tensor>: found <type and shape>, needed <needed>".
[[noreturn]] void reject(const Tensor& tensor, std::string_view needed);

}  // namespace sprat::checkpoint
