#include "checkpoint/json_text.h"

#include "core/text.h"

namespace sprat::checkpoint {
namespace {

std::string indented_between(char open, const std::vector<std::string>& lines, char close) {
  std::string json(1, open);
  for (const std::string& line : lines) {
    json += &line == lines.data() ? "\n  " : ",\n  ";
    // A line break inside a string is escaped, so every one here is between values.
    for (const char character : line) {
      json += character;
      if (character == '\n') json += "  ";
    }
  }
  return json + (lines.empty() ? "" : "\n") + close;
}

}  // namespace

std::string json_object(const JsonMembers& members) {
  std::vector<std::string> lines;
  lines.reserve(members.size());
  for (const auto& [key, value] : members) lines.push_back(text("{}: {}", json_string(key), value));
  return indented_between('{', lines, '}');
}

std::string json_list(const std::vector<std::string>& items) {
  return indented_between('[', items, ']');
}

}  // namespace sprat::checkpoint
