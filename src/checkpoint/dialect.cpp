#include "checkpoint/dialect.h"

#include <charconv>

#include "core/text.h"

namespace sprat::checkpoint {

Json Declaration::operator[](std::string_view key) const {
  Json setting = sources.front()[key];
  for (const Json& source : sources) setting = setting.or_else(source[key]);
  return setting;
}

Code parse_bits(const Json& bits) {
  const int64_t width = bits.integer();
  if (width != 2 && width != 3 && width != 4 && width != 8) bits.reject("2, 3, 4 or 8 bits");
  return integer_code(width);
}

int64_t parse_size(const Json& size) {
  const int64_t value = size.integer();
  if (value < 1 || value > kMaxExtent) size.reject(text("a size of 1 to {}", kMaxExtent));
  return value;
}

int64_t parse_group_size(const Json& size) { return size.integer() == -1 ? 0 : parse_size(size); }

Block parse_block(const Json& block) {
  if (const std::vector<Json> sizes = block.items(); sizes.size() == 2) {
    return {parse_size(sizes[0]), parse_size(sizes[1])};
  }
  const std::string sizes = block.is_string() ? block.keyword() : "";
  const char* end = sizes.data() + sizes.size();
  Block parsed{0, 0};
  const char* next = std::from_chars(sizes.data(), end, parsed.rows).ptr;
  if (*next == 'x') next = std::from_chars(next + 1, end, parsed.columns).ptr;
  if (next != end || std::min(parsed.rows, parsed.columns) < 1 ||
      std::max(parsed.rows, parsed.columns) > kMaxExtent) {
    block.reject("a block size such as [128, 128]");
  }
  return parsed;
}

void refuse_if_set(const Json& setting, std::string_view feature) {
  if (setting.is_empty()) return;
  if (setting.is_object() || setting.is_list() || setting.is_string() || setting.boolean(false)) {
    fail("{} is set, and sprat cannot run {}", setting.place(), feature);
  }
}

}  // namespace sprat::checkpoint
