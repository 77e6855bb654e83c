#pragma once

#include <span>

#include "cpu/kernel_set.h"
#include "sprat/moe.h"

namespace sprat::cpu {

/// Adjacent routes of one expert, which one pass over its weights serves.
struct Block {
  int32_t expert;
  int32_t first;
  int32_t size;
};

/// What some blocks cost for each weight of an expert, in tokens.
struct BlockCosts {
  explicit BlockCosts(std::span<const Block> blocks);

  int64_t total = 0;
  int64_t largest = 0;
};

/// The routes whose experts exist: by expert, then by token, then as given.
struct SortedRoutes {
  std::span<const Route> routes;
  std::span<const Block> blocks;
};

/// `routes` and `blocks` each have room for an entry for every id of `tokens`. A route counts its
/// token from the first of them.
SortedRoutes sort_routes(const Routing& routing, Range tokens, int64_t experts,
                         bool weight_on_input, Route* routes, Block* blocks);

}  // namespace sprat::cpu
