#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "cpu/pack.h"
#include "sprat/activations.h"
#include "sprat/expert.h"

namespace sprat::cpu {

/// In the order in which an expert's weights lie in memory. Ungated experts have no `Gate`.
enum class Projection : uint8_t { Up, Gate, Down };

/// Where a weight's prepared inputs come from.
enum class InputSource : uint8_t {
  Route,  ///< They are prepared for each route.
  Token,  ///< They are prepared once for each token, as `ExpertWeights::common` wants them.
  Up,     ///< A gate reads those of its expert's up projection.
};

/// The experts' weights in the order of `Projection`, expert by expert.
std::vector<UnpackedWeight> unpacked_weights(std::span<const Expert> experts);

/// A layer's packed experts, and what follows from their formats alone.
class ExpertWeights {
 public:
  /// `weights` are in the order of `unpacked_weights`.
  ExpertWeights(std::vector<PackedWeight> weights, bool is_gated);

  int64_t count() const { return std::ssize(weights_) / projections_; }
  int64_t hidden() const { return common().input_columns; }
  int64_t intermediate() const { return common().layout.rows; }
  /// The projections that read the layer's input.
  std::span<const Projection> upward() const {
    static constexpr std::array kBoth = {Projection::Up, Projection::Gate};
    return std::span(kBoth).first(projections_ - 1);
  }

  std::span<const PackedWeight> all() const { return weights_; }
  const PackedWeight& at(int64_t expert, Projection projection) const {
    return weights_[index_of(expert, projection)];
  }

  /// What `requested` means for the whole layer when each expert has about `tokens` tokens. Each
  /// weight then passes the result to `choose_activations`.
  Activations choose_activations(Activations requested, int64_t tokens) const;

  /// The up projection whose input most experts want, if there is one; otherwise any of them.
  const PackedWeight& common() const { return at(common_, Projection::Up); }
  /// Whether any source is `Token`.
  bool shares_tokens(Activations activations) const { return sharing(activations).shares_tokens; }
  InputSource source(int64_t expert, Projection projection, Activations activations) const {
    return sharing(activations).sources[index_of(expert, projection)];
  }

 private:
  struct Sharing {
    std::vector<InputSource> sources;  ///< For each weight.
    bool shares_tokens = false;
  };

  int64_t index_of(int64_t expert, Projection projection) const {
    return expert * projections_ + std::min(static_cast<int>(projection), projections_ - 1);
  }
  const Sharing& sharing(Activations activations) const {
    return activations == Activations::Declared ? declared_ : undeclared_;
  }
  int64_t find_common() const;
  Sharing find_sharing(bool declared) const;

  int projections_;
  std::vector<PackedWeight> weights_;
  int64_t common_ = 0;
  Sharing declared_;
  Sharing undeclared_;  ///< Static input scales often are all that sets experts apart.
  bool takes_int8_ = false;
  int64_t least_declared_tokens_ = 0;  ///< The most that any weight needs; 0 if none declares.
};

}  // namespace sprat::cpu
