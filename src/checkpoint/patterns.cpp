#include "checkpoint/patterns.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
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

/// PCRE2's own limit restarts at each place in the name and cannot be read back, so steps are
/// counted here, at a callout before every item of a pattern.
struct StepCounter {
  /// Passing over this many characters in one item counts as a step.
  static constexpr int64_t kCharactersPerStep = 16;

  static int count(pcre2_callout_block* place, void* counter) {
    auto& [left, position] = *static_cast<StepCounter*>(counter);
    const auto next = static_cast<int64_t>(place->current_position);
    left -= 1 + std::abs(next - std::exchange(position, next)) / kCharactersPerStep;
    return left < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
  }

  int64_t& left;
  int64_t position = 0;
};

}  // namespace

class Patterns::Regex {
 public:
  Regex(std::string_view expression, Anchor anchor, Json origin) : origin_(std::move(origin)) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(units_of(expression), expression.size(),
                              PCRE2_AUTO_CALLOUT | (anchor == Anchor::Start ? PCRE2_ANCHORED : 0),
                              &error, &offset, nullptr));
    if (!code_) fail("{}: not a regular expression: {}", origin_.place(), message_of(error));
  }

  bool matches(std::string_view name, pcre2_match_data* data, pcre2_match_context* context,
               int64_t& steps_left) const {
    StepCounter counter{--steps_left};
    pcre2_set_callout(context, StepCounter::count, &counter);
    const int result =
        steps_left < 0 ? PCRE2_ERROR_MATCHLIMIT
                       : pcre2_match(code_.get(), units_of(name), name.size(), 0, 0, data, context);
    if (result == PCRE2_ERROR_MATCHLIMIT) {
      fail(
          "{}: gave up matching this pattern against {}; the limit is {} steps for a name and {} "
          "for all",
          origin_.place(), name, kMaxStepsPerName, kMaxSteps);
    }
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
  answers_.clear();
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
  const std::scoped_lock lock(mutex_);
  std::string key(name);
  if (const auto known = answers_.find(key); known != answers_.end()) return known->second;
  // Taken in advance, so that a search that gives up has paid too.
  int64_t allowance = std::min(steps_left_, kMaxStepsPerName);
  steps_left_ -= allowance;
  const std::optional<size_t> answer = search(name, allowance);
  steps_left_ += allowance;
  return answers_[std::move(key)] = answer;
}

std::vector<size_t> Patterns::candidates_for(std::string_view name, int64_t& steps_left) const {
  std::vector<size_t> candidates = scanned_;
  std::string part;
  for (const size_t length : literal_lengths_) {
    if (length > name.size()) break;
    for (size_t at = 0; at + length <= name.size(); ++at) {
      steps_left -= 1 + static_cast<int64_t>(length) / StepCounter::kCharactersPerStep;
      const auto found = by_literal_.find(part.assign(name, at, length));
      if (found != by_literal_.end()) candidates.push_back(found->second);
    }
  }
  if (candidates.size() > scanned_.size()) std::ranges::sort(candidates);
  steps_left -= std::ssize(candidates) / StepCounter::kCharactersPerStep;
  return candidates;
}

std::optional<size_t> Patterns::search(std::string_view name, int64_t& steps_left) const {
  const Owned<pcre2_match_data> data(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const Owned<pcre2_match_context> context(pcre2_match_context_create(nullptr),
                                           pcre2_match_context_free);
  if (!data || !context) throw std::bad_alloc();
  pcre2_set_heap_limit(context.get(), /*KiB=*/16 * 1024);
  for (const size_t index : candidates_for(name, steps_left)) {
    if (regexes_[index]->matches(name, data.get(), context.get(), steps_left)) return index;
  }
  return std::nullopt;
}

}  // namespace sprat::checkpoint
