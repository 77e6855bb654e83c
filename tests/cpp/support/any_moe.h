#pragma once

#include "support/experts.h"
#include "support/schemes.h"

namespace sprat::test {

/// A random layer. Its experts, and gate, up and down, sometimes differ in scheme.
struct AnyMoe {
  explicit AnyMoe(Dice& dice)
      : options{.activations = any_mode(dice),
                .activation = any_activation(dice),
                .weight_on_input = dice.roll(0, 3) == 0} {
    const auto hidden = dice.pick<int64_t>({dice.roll(17, 70), 128, dice.roll(71, 300)});
    const auto intermediate = dice.pick<int64_t>({dice.roll(17, 70), 128, dice.roll(71, 200)});
    const auto draw = [&] {
      const Scheme published = schemes::kAll[dice.roll(0, std::ssize(schemes::kAll) - 1)];
      return dice.flip() ? published : any_scheme(dice);
    };
    const bool mixed = dice.roll(0, 3) == 0;
    ExpertOptions kind{.gated = options.activation.is_gated(),
                       .biases = dice.flip(),
                       .input_scales = dice.roll(0, 3) == 0,
                       .unequal_static_scales = dice.flip()};
    if (dice.roll(0, 3) == 0) kind.up_scheme = draw();
    if (dice.roll(0, 3) == 0) kind.down_scheme = draw();
    const Scheme usual = draw();
    for (int64_t left = dice.pick({1, 2, 3, 5, 9}); left > 0; --left) {
      if (mixed) kind.biases = dice.flip();
      experts.push_back(random_expert(dice, mixed ? draw() : usual, hidden, intermediate, kind));
    }
    if (dice.roll(0, 3) != 0) return;
    const int64_t begin = dice.roll(0, intermediate - 16);
    const Range cut{begin, dice.roll(begin + 16, intermediate)};
    for (Expert& expert : experts) expert = expert.slice(cut);
  }

  MoeOptions options;
  std::vector<Expert> experts;
};

/// The loosest bound of any of the experts' weights.
inline double loosest_tolerance(std::span<const Expert> experts, Activations launched) {
  double tolerance = 0;
  for (const Expert& expert : experts) {
    for (const Weight& weight : {expert.gate.value_or(expert.up), expert.up, expert.down}) {
      tolerance = std::max(tolerance, moe_tolerance(weight.scheme(), launched));
    }
  }
  return tolerance;
}

}  // namespace sprat::test
