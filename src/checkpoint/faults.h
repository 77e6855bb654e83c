#pragma once

#include <string>
#include <vector>

#include "sprat/error.h"

namespace sprat::checkpoint {

/// What becomes of an error in one shard or module. Loading stops at it; a diagnosis notes it and
/// goes on to the next.
class Faults {
 public:
  /// After this many, errors are thrown again.
  static constexpr size_t kMostNoted = 100;

  Faults() = default;
  explicit Faults(std::vector<std::string>& notes) : notes_(&notes) {}

  /// Of those noted so far.
  size_t count() const { return notes_ == nullptr ? 0 : notes_->size(); }

  /// Returns whether the step succeeded.
  template <class Step>
  bool attempt(const Step& step) const {
    try {
      step();
      return true;
    } catch (const Error& error) {
      if (notes_ == nullptr || notes_->size() >= kMostNoted) throw;
      notes_->emplace_back(error.what());
      return false;
    }
  }

 private:
  std::vector<std::string>* notes_ = nullptr;
};

}  // namespace sprat::checkpoint
