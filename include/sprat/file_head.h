#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace sprat {

/// The start of a file that is kept elsewhere: all of a JSON file, and at least the length and the
/// header of a safetensors file.
struct FileHead {
  std::string bytes;
  int64_t size = 0;  ///< Of the whole file.
};

/// A model's files, by their names in its folder.
using FileHeads = std::map<std::string, FileHead, std::less<>>;

}  // namespace sprat
