#pragma once

// Writing JSON. Every value here is JSON text already.

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace sprat::checkpoint {

using JsonMembers = std::vector<std::pair<std::string, std::string>>;

/// Defined beside the parser, whose library it shares.
std::string json_string(std::string_view characters);

/// These put each value on a line of its own, as transformers does.
std::string json_object(const JsonMembers& members);
std::string json_list(const std::vector<std::string>& items);

}  // namespace sprat::checkpoint
