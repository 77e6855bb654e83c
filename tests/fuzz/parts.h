#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace sprat::fuzz {

/// An input is several files, each after a line "@@ <its name>". seeds.py writes them so.
inline std::map<std::string, std::string> split_files(const uint8_t* data, size_t size) {
  constexpr std::string_view kMark = "\n@@ ";
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  std::map<std::string, std::string> files;
  for (size_t at = input.find(kMark); at != std::string_view::npos;) {
    const size_t start = at + kMark.size();
    at = input.find(kMark, start);
    const std::string_view part = input.substr(start, at - start);
    const size_t line_end = part.find('\n');
    if (line_end == std::string_view::npos) continue;
    files.emplace(part.substr(0, line_end), part.substr(line_end + 1));
  }
  return files;
}

}  // namespace sprat::fuzz
