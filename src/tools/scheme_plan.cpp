#include "tools/scheme_plan.h"

#include <fnmatch.h>

#include <algorithm>
#include <numeric>

#include "core/text.h"
#include "sprat/quantize.h"

namespace sprat::tools {
namespace {

/// Whether other engines can load this matrix quantized: it has to be a Linear of its own to them.
bool may_be_overridden(const Matrix& matrix, const Json& config) {
  if (matrix.role == Role::Head) return !config["tie_word_embeddings"].boolean(false);
  return matrix.role != Role::Table && matrix.role != Role::Router;
}

void check_takes(const Inventory& model, const Matrix& matrix, const Scheme& scheme) {
  if (model.dialect != "none") {
    fail(
        "{} is already quantized ({}), and weights are never rounded twice unasked; write it with "
        "the scheme bf16 first",
        model.config_files.folder.string(), model.dialect);
  }
  if (is_conv1d(model.config(), matrix.name)) {
    fail(
        "{}: this model stores its matrices transposed, in Conv1D layers, which compressed-tensors "
        "cannot describe; quantize it as it loads instead",
        matrix.name);
  }
  const int64_t columns = matrix.outline.columns;
  if (scheme.group_size == 0 || columns % scheme.group_size == 0) return;
  const int64_t group = std::gcd(columns, scheme.group_size);
  const std::string smaller = is_integer(scheme.code) && group % 16 == 0
                                  ? text("use {}-g{}, or ", to_string(scheme.code), group)
                                  : "";
  fail(
      "{}: found {} inputs, but compressed-tensors needs whole groups of {} for {}; {}override the "
      "scheme of '{}'",
      matrix.name, columns, scheme.group_size, to_string(scheme), smaller,
      without_numbers(matrix.name));
}

}  // namespace

Scheme parse_target(std::string_view name) {
  if (name == "bf16") return {.code = Code::BF16};
  try {
    return parse_scheme(name);
  } catch (const Error& error) {
    fail("{}; or bf16", error.what());
  }
}

SchemePlan::SchemePlan(const Inventory& model, const QuantizeOptions& options)
    : model_(model), options_(options), usual_(parse_target(options.scheme)) {
  for (const SchemeOverride& rule : options.overrides)
    overrides_.push_back(parse_target(rule.scheme));
  std::vector<bool> matched(overrides_.size());
  model.for_each_matrix([&](const Matrix& matrix) { choices_[&matrix] = choose(matrix, matched); });
  if (const auto idle = std::ranges::find(matched, false); idle != matched.end()) {
    fail(
        "the override '{}' decides no layer; a pattern matches whole names, as in '*.down_proj', "
        "the first match wins, and embeddings, routers and tied heads are never quantized",
        options.overrides[idle - matched.begin()].pattern);
  }
  bool quantizes = false;
  model.for_each_matrix([&](const Matrix& matrix) {
    const Choice& choice = (*this)[matrix];
    if (choice.quantizes()) check_takes(model, matrix, *choice.scheme);
    quantizes |= choice.quantizes();
  });
  if (!quantizes && !is_plain(usual_.code)) {
    fail("{}: found no linear layer to quantize", model.config_files.folder.string());
  }
}

Choice SchemePlan::choose(const Matrix& matrix, std::vector<bool>& matched) const {
  if (may_be_overridden(matrix, model_.config())) {
    for (size_t rule = 0; rule < overrides_.size(); ++rule) {
      if (fnmatch(options_.overrides[rule].pattern.c_str(), matrix.name.c_str(), 0) != 0) continue;
      matched[rule] = true;
      return {overrides_[rule], "override"};
    }
  }
  if (matrix.role == Role::Linear || model_.catalog->is_quantized(matrix.name)) {
    return {usual_, "default"};
  }
  return {std::nullopt, describe(matrix.role)};
}

std::vector<SchemeCount> SchemePlan::counts() const {
  std::vector<SchemeCount> counts;
  model_.for_each_matrix([&](const Matrix& matrix) {
    const Choice& choice = (*this)[matrix];
    const std::string scheme = to_string(choice.scheme.value_or(matrix.outline.scheme));
    auto found = std::ranges::find_if(counts, [&](const SchemeCount& count) {
      return count.scheme == scheme && count.reason == choice.reason;
    });
    if (found == counts.end()) found = counts.insert(found, {scheme, std::string(choice.reason)});
    ++found->matrices;
  });
  std::ranges::stable_sort(counts, std::greater{}, &SchemeCount::matrices);
  return counts;
}

}  // namespace sprat::tools
