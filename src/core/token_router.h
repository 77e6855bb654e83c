#pragma once

// The router's rules, written once for every device. A team of lanes routes one token: a single
// thread on the CPU, and a warp on a GPU.

#include <cmath>
#include <cstdint>

#include "core/arithmetic.h"
#include "sprat/moe.h"
#include "sprat/router.h"

namespace sprat {

/// An integer that orders as a float does. NaN is highest, and `kNoRank` is below minus infinity.
using Rank = uint32_t;
inline constexpr Rank kNoRank = 0;

SPRAT_INLINE Rank rank_of(float value) {
  constexpr uint32_t kSign = 0x80000000;
  const auto bits = bits_as<uint32_t>(value);
  if ((bits & ~kSign) > 0x7F800000) return ~Rank{0};
  return bits > kSign ? ~bits : bits | kSign;  // The two zeros tie.
}

SPRAT_INLINE float value_of(Rank rank) {
  return bits_as<float>(rank >> 31 != 0 ? rank & 0x7FFFFFFF : ~rank);
}

/// Memory that a team's lanes share.
struct RouterScratch {
  float* logits;      ///< One per expert.
  Rank* ranks;        ///< One per expert.
  Rank* group_ranks;  ///< One per group.
  int32_t* chosen;    ///< One per route.
};

/// A `Team` has `kLanes`, its own `lane()`, the reductions `highest`, `lowest` and `sum`, whose
/// result every lane gets, and `sync()`, which makes the lanes' writes visible to each other.
/// Element i of each scratch array is written by lane i % kLanes alone.
template <class Team>
class TokenRouter {
 public:
  SPRAT_INLINE TokenRouter(const RouterOptions& options, int experts, int top_k,
                           const RouterScratch& scratch)
      : options_(options), experts_(experts), top_k_(top_k), scratch_(scratch) {}

  /// Each lane has put its share of the token's logits in the scratch.
  SPRAT_INLINE void route(int32_t* ids, float* weights) {
    if (options_.scoring == Scoring::Softmax) prepare_softmax();
    rank_experts();
    if (is_grouped()) exclude_groups();
    Candidate own = own_best(scratch_.ranks, experts_);
    for (int slot = 0; slot < top_k_; ++slot) {
      const int id = take_best(scratch_.ranks, experts_, own);
      if (slot % kLanes == Team::lane()) scratch_.chosen[slot] = id;
    }
    Team::sync();
    write_routes(ids, weights);
  }

 private:
  static constexpr int kLanes = Team::kLanes;

  struct Candidate {
    Rank rank;
    int index;
  };

  SPRAT_INLINE bool is_biased() const { return options_.correction_bias != nullptr; }
  SPRAT_INLINE bool is_grouped() const { return options_.top_groups < options_.groups; }

  SPRAT_INLINE float score(float logit) const {
    if (options_.scoring == Scoring::Softmax) return expf(logit - highest_logit_) * inverse_total_;
    if (options_.scoring == Scoring::Sigmoid) return 1 / (1 + expf(-logit));
    return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
  }

  SPRAT_INLINE void prepare_softmax() {
    Rank highest = kNoRank;
    for (int id = Team::lane(); id < experts_; id += kLanes) {
      const Rank rank = rank_of(scratch_.logits[id]);
      highest = rank > highest ? rank : highest;
    }
    highest_logit_ = value_of(Team::highest(highest));
    if (options_.renormalize && !is_biased() && !is_grouped()) return;  // The total would cancel.
    float total = 0;
    for (int id = Team::lane(); id < experts_; id += kLanes) {
      total += expf(scratch_.logits[id] - highest_logit_);
    }
    inverse_total_ = 1 / Team::sum(total);
  }

  /// Without a bias, logits give the scores' order, and stay apart where the scores saturate.
  SPRAT_INLINE void rank_experts() const {
    for (int id = Team::lane(); id < experts_; id += kLanes) {
      const float logit = scratch_.logits[id];
      scratch_.ranks[id] =
          rank_of(is_biased() ? score(logit) + options_.correction_bias[id] : logit);
    }
  }

  /// The score plus the bias of an expert with this rank.
  SPRAT_INLINE float merit(Rank rank) const {
    return is_biased() ? value_of(rank) : score(value_of(rank));
  }

  SPRAT_INLINE Rank rank_group(const Rank* members, int size) const {
    Rank first = kNoRank;
    Rank second = kNoRank;
    // Lanes start at different members, and so in different banks of a GPU's shared memory.
    const int start = Team::lane() % size;
    for (int i = start; i < start + size; ++i) {
      const Rank rank = members[i < size ? i : i - size];
      const Rank loser = rank < first ? rank : first;
      first = rank < first ? first : rank;
      second = loser < second ? second : loser;
    }
    return rank_of(options_.group_score_terms == 1 ? merit(first) : merit(first) + merit(second));
  }

  /// Leaves the experts outside the best groups with no rank.
  SPRAT_INLINE void exclude_groups() const {
    const int size = experts_ / options_.groups;
    Team::sync();
    for (int group = Team::lane(); group < options_.groups; group += kLanes) {
      scratch_.group_ranks[group] = rank_group(&scratch_.ranks[group * size], size);
    }
    Candidate own = own_best(scratch_.group_ranks, options_.groups);
    for (int kept = 0; kept < options_.top_groups; ++kept) {
      take_best(scratch_.group_ranks, options_.groups, own);
    }
    Team::sync();
    for (int id = Team::lane(); id < experts_; id += kLanes) {
      const bool taken = scratch_.group_ranks[id / size] == kNoRank;
      if (!taken) scratch_.ranks[id] = kNoRank;
    }
  }

  /// The first of the highest among this lane's share of `ranks`.
  SPRAT_INLINE static Candidate own_best(const Rank* ranks, int count) {
    Candidate best{kNoRank, 0};
    for (int i = Team::lane(); i < count; i += kLanes) {
      if (ranks[i] > best.rank) best = {ranks[i], i};
    }
    return best;
  }

  /// Returns the index of the first of the highest ranks, and leaves it with none. At least one has
  /// a rank. `own` is this lane's `own_best`, before and after.
  SPRAT_INLINE static int take_best(Rank* ranks, int count, Candidate& own) {
    const Rank highest = Team::highest(own.rank);
    const int index = Team::lowest(own.rank == highest ? own.index : count);
    if (index % kLanes == Team::lane()) {
      ranks[index] = kNoRank;
      own = own_best(ranks, count);
    }
    return index;
  }

  SPRAT_INLINE void write_routes(int32_t* ids, float* weights) const {
    float scores[ceil_div(kMostRoutes, kLanes)] = {};
    float sum = 0;
    for (int turn = 0; turn < ceil_div(kMostRoutes, kLanes) && turn * kLanes < top_k_; ++turn) {
      const int slot = turn * kLanes + Team::lane();
      if (slot < top_k_) scores[turn] = score(scratch_.logits[scratch_.chosen[slot]]);
      sum += scores[turn];
    }
    const float divisor = options_.renormalize ? Team::sum(sum) + 1e-20F : 1;
    for (int turn = 0; turn < ceil_div(kMostRoutes, kLanes); ++turn) {
      const int slot = turn * kLanes + Team::lane();
      if (slot >= top_k_) break;
      ids[slot] = scratch_.chosen[slot];
      weights[slot] = scores[turn] / divisor * options_.scale;
    }
  }

  RouterOptions options_;
  int experts_;
  int top_k_;
  RouterScratch scratch_;
  float highest_logit_ = 0;
  float inverse_total_ = 1;
};

}  // namespace sprat
