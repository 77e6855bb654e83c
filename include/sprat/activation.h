#pragma once

#include <cstdint>
#include <string_view>

namespace sprat {

/// The function between an expert's projections, of the gate's output `a` and the up projection's
/// `u`. Not to be confused with `Activations`, which is a precision.
struct Activation {
  enum class Kind : uint8_t {
    Silu,      ///< a sigmoid(a) u
    Gelu,      ///< gelu(a) u, with erf
    GeluTanh,  ///< The same with the tanh approximation
    GptOss,    ///< a sigmoid(alpha a) (u + 1)
    Relu2,     ///< max(u, 0)^2, with no gate
    Situ,      ///< beta tanh(a / beta) sigmoid(a) times linear_beta tanh(u / linear_beta)
  };

  Kind kind = Kind::Silu;
  /// Above 0, `a` is first capped at it and `u` clamped to plus or minus it.
  float limit = 0;
  float alpha = 1.702F;
  float beta = 4;
  float linear_beta = 25;  ///< With 0, `Situ` takes `u` as it is.

  constexpr bool is_gated() const { return kind != Kind::Relu2; }
  friend constexpr bool operator==(const Activation&, const Activation&) = default;
};

/// "silu", "gelu", "gelu_tanh", "gpt_oss" (whose limit is 7), "relu2" or "situ", or a name that
/// model configs use for one of them. Throws for any other.
Activation parse_activation(std::string_view name);

std::string_view to_string(Activation::Kind kind);

}  // namespace sprat
