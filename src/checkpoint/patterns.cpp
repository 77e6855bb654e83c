#include "checkpoint/patterns.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include "core/text.h"

namespace sprat::checkpoint {
namespace {

/// A list of up to this many patterns is simply tried in order.
constexpr size_t kShortList = 64;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

PCRE2_SPTR units_of(std::string_view characters) {
  return reinterpret_cast<PCRE2_SPTR>(characters.data());
}

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// "mlp.up_proj" for `.*mlp\.up_proj$` and the like. Empty for a pattern that does more.
std::string literal_of(std::string_view expression) {
  for (const std::string_view edge : {"^", "$", ".*"}) {
    if (expression.starts_with(edge)) expression.remove_prefix(edge.size());
    if (expression.ends_with(edge)) expression.remove_suffix(edge.size());
  }
  std::string literal;
  for (size_t at = 0; at < expression.size(); ++at) {
    if (expression.substr(at).starts_with("\\.")) ++at;
    const char next = expression[at];
    if (std::isalnum(static_cast<unsigned char>(next)) == 0 && next != '_' && next != '.')
      return "";
    literal += next;
  }
  return literal;
}

}  // namespace

class Patterns::Regex {
 public:
  Regex(std::string_view expression, Anchor anchor, Json origin) : origin_(std::move(origin)) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(units_of(expression), expression.size(),
                              anchor == Anchor::Start ? PCRE2_ANCHORED : 0, &error, &offset,
                              nullptr));
    if (!code_) fail("{}: not a regular expression: {}", origin_.place(), message_of(error));
  }

  bool matches(std::string_view name, pcre2_match_data* data, pcre2_match_context* limits) const {
    const int result = pcre2_match(code_.get(), units_of(name), name.size(), 0, 0, data, limits);
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
      fail("{}: gave up matching this pattern against {}: {}", origin_.place(), name,
           message_of(result));
    }
    return result >= 0;
  }

 private:
  Json origin_;
  Owned<pcre2_code> code_{nullptr, pcre2_code_free};
};

void Patterns::add(std::string_view expression, const Json& origin) {
  const size_t index = regexes_.size();
  regexes_.push_back(std::make_shared<const Regex>(expression, anchor_, origin));
  const std::string literal = index < kShortList ? "" : literal_of(expression);
  if (!literal.empty() && by_literal_.try_emplace(literal, index).second) {
    literal_lengths_.insert(literal.size());
    return;
  }
  if (scanned_.size() == kMaxScanned) {
    fail("{}: found more patterns than the limit of {}", origin.place(), kMaxScanned);
  }
  scanned_.push_back(index);
}

std::optional<size_t> Patterns::first_match(std::string_view name) const {
  if (regexes_.empty()) return std::nullopt;
  std::vector<size_t> candidates = scanned_;
  std::string part;
  for (const size_t length : literal_lengths_) {
    for (size_t at = 0; at + length <= name.size(); ++at) {
      const auto found = by_literal_.find(part.assign(name, at, length));
      if (found != by_literal_.end()) candidates.push_back(found->second);
    }
  }
  std::ranges::sort(candidates);

  const Owned<pcre2_match_data> data(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const Owned<pcre2_match_context> limits(pcre2_match_context_create(nullptr),
                                          pcre2_match_context_free);
  if (!data || !limits) throw std::bad_alloc();
  pcre2_set_match_limit(limits.get(), kMaxSteps / scanned_.size());
  pcre2_set_heap_limit(limits.get(), /*KiB=*/16 * 1024);
  for (const size_t index : candidates) {
    if (regexes_[index]->matches(name, data.get(), limits.get())) return index;
  }
  return std::nullopt;
}

}  // namespace sprat::checkpoint
