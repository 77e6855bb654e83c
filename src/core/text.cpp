// fmt is compiled into this file, so that a wheel needs no libfmt.
#define FMT_HEADER_ONLY

#include "core/text.h"

#include <fmt/format.h>

namespace sprat {

std::string vtext(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

}  // namespace sprat
