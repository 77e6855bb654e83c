#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/convert.h"
#include "core/moe_checks.h"
#include "sprat/reference.h"

namespace sprat::reference {
namespace {

std::vector<double> scores_of(const std::vector<double>& logits, Scoring scoring) {
  const double highest = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - highest);
  std::vector<double> scores(logits.size());
  std::ranges::transform(logits, scores.begin(), [&](double logit) {
    if (scoring == Scoring::Softmax) return std::exp(logit - highest) / total;
    if (scoring == Scoring::Sigmoid) return 1 / (1 + std::exp(-logit));
    return std::sqrt(logit > 40 ? logit : std::log1p(std::exp(logit)));
  });
  return scores;
}

/// The indices of `values`: NaNs, then from the highest down. Ties keep their order.
std::vector<int32_t> best_first(std::span<const double> values) {
  std::vector<int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int32_t a, int32_t b) {
    return values[a] > values[b] || (std::isnan(values[a]) && !std::isnan(values[b]));
  });
  return order;
}

/// Whether each group is among the best.
std::vector<bool> kept_groups(std::span<const double> merits, const RouterOptions& options) {
  std::vector<bool> kept(options.groups, options.top_groups == options.groups);
  if (options.top_groups == options.groups) return kept;
  const size_t size = merits.size() / options.groups;
  std::vector<double> sums(options.groups);
  for (size_t group = 0; group < sums.size(); ++group) {
    const auto members = merits.subspan(group * size, size);
    const std::vector<int32_t> order = best_first(members);
    for (int term = 0; term < options.group_score_terms; ++term) {
      sums[group] += members[order[term]];
    }
  }
  const std::vector<int32_t> order = best_first(sums);
  for (int place = 0; place < options.top_groups; ++place) kept[order[place]] = true;
  return kept;
}

void route_token(const std::vector<double>& logits, int64_t top_k, const RouterOptions& options,
                 Routes& routes) {
  const std::vector<double> scores = scores_of(logits, options.scoring);
  std::vector<double> merits = scores;
  const bool biased = options.correction_bias != nullptr;
  for (size_t id = 0; biased && id < merits.size(); ++id) merits[id] += options.correction_bias[id];

  const std::vector<bool> kept = kept_groups(merits, options);
  const size_t group_size = logits.size() / options.groups;
  // Scores rise with logits, which stay apart where scores saturate.
  std::vector<int32_t> chosen = best_first(biased ? merits : logits);
  std::erase_if(chosen, [&](int32_t id) { return !kept[id / group_size]; });
  chosen.resize(top_k);

  double sum = 1e-20;
  for (const int32_t id : chosen) sum += scores[id];
  for (const int32_t id : chosen) {
    routes.ids.push_back(id);
    routes.weights.push_back(scores[id] / (options.renormalize ? sum : 1) * options.scale);
  }
}

}  // namespace

Routes route(const ConstMatrixView& logits, int64_t top_k, const RouterOptions& options) {
  check_router({"router", Device::cpu()}, logits, options, top_k);
  Routes routes;
  std::vector<float> row(logits.columns);
  const int64_t row_bytes = logits.row_stride * size_of(logits.dtype);
  for (int64_t token = 0; token < logits.rows; ++token) {
    to_floats(static_cast<const std::byte*>(logits.data) + token * row_bytes, logits.dtype,
              logits.columns, row.data());
    route_token({row.begin(), row.end()}, top_k, options, routes);
  }
  return routes;
}

}  // namespace sprat::reference
