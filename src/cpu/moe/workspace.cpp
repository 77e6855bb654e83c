#include "cpu/moe/workspace.h"

#include <algorithm>

#include "cpu/product.h"

namespace sprat::cpu {
namespace {

/// Lets 16 threads each take whole blocks. Fewer threads leave most of their pages untouched.
constexpr int64_t kMostSlots = 16 * kMostBlockTokens;

int64_t panel_floats_bytes(int64_t columns) {
  return round_up(columns, kPanelRows) * int64_t{sizeof(float)};
}

}  // namespace

Strides::Strides(const KernelSet& kernels, const ExpertWeights& weights)
    : sums(panel_floats_bytes(weights.hidden())),
      // A line more, so that a panel's rows fall in different sets of a cache.
      values(panel_floats_bytes(weights.intermediate()) + kCacheLine) {
  const auto fit = [&](const PackedWeight& weight, int64_t& records) {
    records = std::max(records, records_bytes(widest_method(kernels, weight), 1));
    scratch = std::max(scratch, scratch_bytes(weight));
  };
  for (int64_t expert = 0; expert < weights.count(); ++expert) {
    for (const Projection projection : weights.upward())
      fit(weights.at(expert, projection), up_records);
    fit(weights.at(expert, Projection::Down), down_records);
  }
}

Workspace::Workspace(const Strides& strides, int64_t tokens, int64_t top_k, std::byte* memory)
    : slots(std::min(tokens * top_k, kMostSlots)) {
  const auto take = [&](int64_t rows, int64_t stride) {
    const Strip strip{memory == nullptr ? nullptr : memory + bytes, stride};
    bytes += round_up(rows * stride, kCacheLine);
    return strip;
  };
  routes = take(tokens * top_k, sizeof(Route));
  blocks = take(tokens * top_k, sizeof(Block));
  down_records = take(tokens * top_k, strides.down_records);
  outputs = take(std::min(tokens * top_k, kMostStoredRoutes), strides.sums);
  token_records = take(tokens, strides.up_records);
  sums = take(tokens, strides.sums);
  scratch = take(slots, strides.scratch);
  up_records = take(slots, strides.up_records);
  gate_records = take(slots, strides.up_records);
  ups = take(slots, strides.values);
  gates = take(slots, strides.values);
}

}  // namespace sprat::cpu
