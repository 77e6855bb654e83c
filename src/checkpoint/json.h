#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace sprat::checkpoint {

/// A place in a JSON document, which may hold nothing. Null counts as nothing, because producers
/// write it for every option left unset. A value of the wrong kind throws an `Error` that names
/// the file and the key.
class Json {
 public:
  /// The index of 500,000 tensors has about 60 MB.
  static constexpr size_t kMaxBytes = 256'000'000;
  static constexpr size_t kMaxValues = 8'000'000;
  static constexpr size_t kMaxDepth = 64;
  /// Of an object that is searched by key. One that is only listed may have any number.
  static constexpr size_t kMaxKeys = 1024;

  /// Throws if a file of this size is too large to parse.
  static void check_size(size_t bytes, std::string_view file);

  /// Parses an object. Takes a byte order mark, and NaN and Infinity as Python writes them.
  static Json parse(std::string_view json, std::string file);

  explicit operator bool() const;
  bool is_object() const;
  bool is_list() const;
  bool is_string() const;
  /// Whether this is nothing, `{}` or `[]`.
  bool is_empty() const;

  /// Takes time in proportion to the number of members. The last duplicate wins, as in Python.
  Json operator[](std::string_view key) const;
  /// This value, or `other` if only that one is there.
  Json or_else(const Json& other) const { return *this || !other ? *this : other; }

  /// The number of members or items.
  size_t size() const;
  /// In file order; none if nothing is here.
  std::vector<Json> members() const;
  /// The same for a list. A lone value counts as a list of one.
  std::vector<Json> items() const;
  /// A member's name.
  std::string_view key() const;

  std::string_view string() const;
  /// A string in lower case.
  std::string keyword(std::string_view fallback = "") const;
  int64_t integer() const;
  int64_t integer(int64_t fallback) const { return *this ? integer() : fallback; }
  double number(double fallback) const;
  bool boolean(bool fallback) const;

  /// As JSON text, with NaN and Infinity as Python writes them.
  std::string dump() const;

  /// "config.json: quantization_config.bits".
  std::string place() const;
  /// Throws "<place> is <value>, needed <needed>".
  [[noreturn]] void reject(std::string_view needed) const;

 private:
  struct Node;
  struct Document;
  class Builder;

  Json(std::shared_ptr<const Document> document, uint32_t index, std::string absent_keys = "");
  const Node& node() const;
  std::vector<Json> children() const;
  std::string describe() const;

  std::shared_ptr<const Document> document_;
  uint32_t index_;
  /// Where nothing is stored: the rest of the path from node `index_`, such as ".meta.quantizer".
  std::string absent_keys_;
};

}  // namespace sprat::checkpoint
