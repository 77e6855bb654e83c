#pragma once

#include <stdexcept>

namespace sprat {

/// Every failure in sprat. The message names the file or tensor, what was found and what was
/// needed.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace sprat
