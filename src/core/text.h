#pragma once

#include <fmt/core.h>

#include <string>

#include "sprat/error.h"

namespace sprat {

/// The only caller of fmt's formatting code, which is therefore compiled once.
std::string vtext(fmt::string_view pattern, fmt::format_args arguments);

/// `fmt::format`.
template <class... Args>
std::string text(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  return vtext(pattern, fmt::make_format_args(arguments...));
}

/// Throws an `Error` with a formatted message.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  throw Error(text(pattern, arguments...));
}

}  // namespace sprat
