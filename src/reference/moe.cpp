#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/arithmetic.h"
#include "core/convert.h"
#include "core/moe_checks.h"
#include "sprat/reference.h"

namespace sprat::reference {
namespace {

struct Route {
  int64_t token;
  float weight;
};

const std::byte* element(const ConstMatrixView& matrix, int64_t row, int64_t column) {
  return static_cast<const std::byte*>(matrix.data) +
         (row * matrix.row_stride + column) * size_of(matrix.dtype);
}

std::vector<std::vector<Route>> routes_by_expert(const Routing& routing, int64_t experts) {
  std::vector<std::vector<Route>> routes(experts);
  for (int64_t token = 0; token < routing.ids.rows; ++token) {
    for (int64_t slot = 0; slot < routing.ids.columns; ++slot) {
      const std::byte* stored = element(routing.ids, token, slot);
      const int64_t id = routing.ids.dtype == DType::I64 ? load_unaligned<int64_t>(stored)
                                                         : load_unaligned<int32_t>(stored);
      if (id < 0 || id >= experts) continue;
      float weight = 0;
      to_floats(element(routing.weights, token, slot), routing.weights.dtype, 1, &weight);
      routes[id].push_back({token, weight});
    }
  }
  return routes;
}

/// The expert's output for each row of `inputs`.
std::vector<double> apply(const Expert& expert, const std::vector<float>& inputs,
                          const MoeOptions& options) {
  const auto project = [&](const Weight& weight, const std::vector<float>& rows, auto& bias) {
    const int64_t width = weight.columns();
    return linear(weight, {rows.data(), DType::F32, std::ssize(rows) / width, width},
                  options.activations, bias);
  };
  const std::vector<double> up = project(expert.up, inputs, expert.up_bias);
  const std::vector<double> gate =
      expert.gate ? project(*expert.gate, inputs, expert.gate_bias) : up;
  std::vector<float> between(up.size());
  for (size_t i = 0; i < up.size(); ++i) {
    between[i] = static_cast<float>(activate(options.activation, gate[i], up[i]));
  }
  return project(expert.down, between, expert.down_bias);
}

}  // namespace

double activate(const Activation& activation, double gate, double up) {
  using enum Activation::Kind;
  check_activation(activation);
  // These keep a NaN in their first argument.
  const double limit = activation.limit;
  const double a = limit > 0 ? std::min(gate, limit) : gate;
  const double u = limit > 0 ? std::clamp(up, -limit, limit) : up;
  const auto logistic = [](double value) { return 1 / (1 + std::exp(-value)); };
  const auto soft_cap = [](double value, double cap) {
    return cap == 0 ? value : cap * std::tanh(value / cap);
  };
  switch (activation.kind) {
    case Silu: return a * logistic(a) * u;
    case Gelu: return a / 2 * (1 + std::erf(a / std::numbers::sqrt2)) * u;
    case GeluTanh: {
      const double inner = std::sqrt(2 / std::numbers::pi) * (a + 0.044715 * a * a * a);
      return a / 2 * (1 + std::tanh(inner)) * u;
    }
    case GptOss: return a * logistic(activation.alpha * a) * (u + 1);
    case Relu2: return std::pow(std::max(u, 0.0), 2);
    default:
      return soft_cap(a, activation.beta) * logistic(a) * soft_cap(u, activation.linear_beta);
  }
}

std::vector<double> moe(std::span<const Expert> experts, const ConstMatrixView& x,
                        const Routing& routing, const MoeOptions& options) {
  check_experts(experts, options.activation);
  const std::string name = layer_name(experts);
  const int64_t hidden = experts.front().up.columns();
  const CallChecks checks{name, Device::cpu()};
  checks.activations("input", x, hidden);
  check_routing(checks, routing, x.rows);

  const auto routes_of = routes_by_expert(routing, std::ssize(experts));
  std::vector<double> y(x.rows * hidden);
  for (size_t expert = 0; expert < experts.size(); ++expert) {
    const std::vector<Route>& routes = routes_of[expert];
    // The first expert runs even if it is idle, so that the options are always checked.
    if (routes.empty() && expert > 0) continue;
    std::vector<float> inputs(routes.size() * hidden);
    for (size_t i = 0; i < routes.size(); ++i) {
      const std::span<float> row(&inputs[i * hidden], hidden);
      to_floats(element(x, routes[i].token, 0), x.dtype, hidden, row.data());
      for (float& value : row) value *= options.weight_on_input ? routes[i].weight : 1;
    }
    const std::vector<double> outputs = apply(experts[expert], inputs, options);
    for (size_t i = 0; i < routes.size(); ++i) {
      const double weight = options.weight_on_input ? 1 : routes[i].weight;
      for (int64_t n = 0; n < hidden; ++n) {
        y[routes[i].token * hidden + n] += weight * outputs[i * hidden + n];
      }
    }
  }
  return y;
}

}  // namespace sprat::reference
