#pragma once

// A chunk's routes in the order of their experts, and the pieces in which they are multiplied.

#include <array>
#include <span>

#include "sprat/moe.h"

namespace sprat::cpu {

/// The most routes in a wave.
inline constexpr int kMostWaveRoutes = 768;

struct Route {
  int32_t token;  ///< In the chunk.
  int32_t expert;
  float weight;
};

/// Where a token's first and last routes are in the sorted order; both -1 if it has none.
struct RouteEnds {
  int32_t first;
  int32_t last;
};

/// Writes the routes of `tokens` whose experts exist, by expert, then by token, then as given, and
/// returns them. `routes` has room for all, and `ends` for each token.
std::span<const Route> sort_routes(const Routing& routing, Range tokens, int64_t experts,
                                   Route* routes, RouteEnds* ends);

/// Routes of one expert that one pass over its weights serves.
struct Block {
  int32_t expert;
  int32_t first;  ///< In the wave.
  int32_t size;
  int32_t cost;        ///< Of one panel, in tokens.
  int32_t cost_ahead;  ///< Of all earlier blocks in the wave.
};

/// Adjacent blocks that go through the layer together, so that what lies between its steps stays in
/// the caches.
class Wave {
 public:
  /// Starts at route `first`, and takes whole blocks up to `most_routes`, which is from
  /// `kMostBlockTokens` to `kMostWaveRoutes`.
  Wave(std::span<const Route> sorted, int64_t first, int64_t most_routes);

  int64_t first() const { return first_; }
  std::span<const Route> routes() const { return routes_; }
  std::span<const Block> blocks() const { return {blocks_.data(), block_count_}; }
  int64_t cost() const { return cost_; }

 private:
  int64_t first_;
  std::span<const Route> routes_;
  std::array<Block, kMostWaveRoutes> blocks_;
  size_t block_count_ = 0;
  int32_t cost_ = 0;
};

}  // namespace sprat::cpu
