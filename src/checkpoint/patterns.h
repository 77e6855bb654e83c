#pragma once

#include <memory>
#include <mutex>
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
  /// A step is one item of a pattern tried at one place. An ordinary pattern takes under 100 a
  /// name.
  static constexpr int64_t kMaxStepsPerName = 1'000'000;
  static constexpr int64_t kMaxSteps = 1'000'000'000;

  explicit Patterns(Anchor anchor, int64_t steps = kMaxSteps)
      : anchor_(anchor), steps_left_(steps) {}

  /// `origin` is named in errors.
  void add(std::string_view expression, const Json& origin);

  /// Counts patterns in the order that they were added. A name costs steps only the first time.
  std::optional<size_t> first_match(std::string_view name) const;

 private:
  class Regex;

  /// The patterns that may match, in order.
  std::vector<size_t> candidates_for(std::string_view name, int64_t& steps_left) const;
  std::optional<size_t> search(std::string_view name, int64_t& steps_left) const;

  Anchor anchor_;
  std::vector<std::shared_ptr<const Regex>> regexes_;
  /// Some producers write a pattern for each of a model's modules, and trying all of them on every
  /// module would be quadratic. So in a long list, those that just spell a name are found by it.
  std::unordered_map<std::string, size_t> by_literal_;
  std::set<size_t> literal_lengths_;
  std::vector<size_t> scanned_;

  mutable std::mutex mutex_;
  mutable std::unordered_map<std::string, std::optional<size_t>> answers_;
  mutable int64_t steps_left_;
};

}  // namespace sprat::checkpoint
