#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "checkpoint/json.h"

namespace sprat::checkpoint {

/// Regular expressions from a config, in Python's syntax, of which the first that matches wins.
class Patterns {
 public:
  /// Python's `re.match` and `re.search`.
  enum class Anchor : uint8_t { Start, None };

  static constexpr size_t kMaxScanned = 1024;
  /// Steps of matching for one name, which the patterns share equally.
  static constexpr uint32_t kMaxSteps = 1'000'000;

  explicit Patterns(Anchor anchor) : anchor_(anchor) {}

  /// `origin` is named in errors.
  void add(std::string_view expression, const Json& origin);

  /// Counts patterns in the order that they were added.
  std::optional<size_t> first_match(std::string_view name) const;

 private:
  class Regex;

  Anchor anchor_;
  std::vector<std::shared_ptr<const Regex>> regexes_;
  /// Some producers write a pattern for each of a model's modules, and trying all of them on every
  /// module would be quadratic. So in a long list, those that just spell a name are found by it.
  std::unordered_map<std::string, size_t> by_literal_;
  std::set<size_t> literal_lengths_;
  std::vector<size_t> scanned_;
};

}  // namespace sprat::checkpoint
