#pragma once

// Random experts and routings, and running a mixture of experts on the device of the current path.

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <vector>

#include "sprat/moe.h"
#include "support/layers.h"
#include "support/weights.h"

namespace sprat::test {

struct ExpertOptions {
  bool gated = true;
  bool biases = false;
  bool input_scales = false;
  /// Static and global scales of the input differ between experts, and between gate and up.
  bool unequal_static_scales = false;
  std::optional<Scheme> up_scheme{};  ///< Where it is not the gate's.
  std::optional<Scheme> down_scheme{};
  std::span<const int64_t> zeroed_columns{};  ///< Of gate and up.
};

/// Every weight has scales of its own. Static input scales suit inputs of about 1.
inline Expert random_expert(Dice& dice, const Scheme& scheme, int64_t hidden, int64_t intermediate,
                            const ExpertOptions& options = {}) {
  const auto draw = [&](Scheme drawn, bool is_down) {
    InputFormat& input = drawn.input;
    if (input.scaling == InputFormat::Scaling::Static ||
        input.scale_type == InputFormat::ScaleType::E4M3) {
      if (options.unequal_static_scales) input.scale *= dice.uniform(0.7F, 2);
      if (is_down) input.scale *= 1 + static_cast<float>(hidden) / 32;  // Its input grows so.
    }
    if (is_down) return random_weight(dice, drawn, hidden, intermediate, {options.input_scales});
    return random_weight(dice, drawn, intermediate, hidden,
                         {options.input_scales, options.zeroed_columns});
  };
  Expert expert{std::nullopt, draw(options.up_scheme.value_or(scheme), false),
                draw(options.down_scheme.value_or(scheme), true)};
  if (options.gated) expert.gate = draw(scheme, false);
  if (options.biases) {
    expert.gate_bias = random_floats(dice, options.gated ? intermediate : 0);
    expert.up_bias = random_floats(dice, intermediate);
    expert.down_bias = random_floats(dice, hidden);
  }
  return expert;
}

inline std::vector<Expert> random_experts(Dice& dice, const Scheme& scheme, int64_t count,
                                          int64_t hidden, int64_t intermediate,
                                          const ExpertOptions& options = {}) {
  std::vector<Expert> experts;
  experts.reserve(count);
  while (std::ssize(experts) < count) {
    experts.push_back(random_expert(dice, scheme, hidden, intermediate, options));
  }
  return experts;
}

struct RouteOptions {
  DType id_type = DType::I32;
  DType weight_type = DType::F32;
  int64_t gap = 0;  ///< Elements between the rows of both matrices.
};

/// A routing in host memory.
struct Routes {
  Routes(int64_t top_k, std::span<const int64_t> chosen, std::span<const float> factors,
         const RouteOptions& options = {})
      : ids(options.id_type, std::ssize(chosen) / top_k, top_k, options.gap),
        weights(options.weight_type, top_k, factors, options.gap) {
    for (int64_t i = 0; i < std::ssize(chosen); ++i) set_id(i / top_k, i % top_k, chosen[i]);
  }

  int64_t top_k() const { return ids.columns; }

  int64_t id(int64_t token, int64_t slot) const {
    const uint8_t* stored = &ids.bytes[ids.offset(token, slot)];
    return ids.dtype == DType::I64 ? load_unaligned<int64_t>(stored)
                                   : load_unaligned<int32_t>(stored);
  }
  void set_id(int64_t token, int64_t slot, int64_t id) {
    std::memcpy(&ids.bytes[ids.offset(token, slot)], &id, size_of(ids.dtype));
  }

  Routing view() const { return {ids.view(), weights.view()}; }

  Matrix ids;
  Matrix weights;
};

/// Each token takes different experts for as long as there are any, with weights of 0.2 to 1.
inline Routes random_routes(Dice& dice, int64_t tokens, int64_t top_k, int64_t experts,
                            const RouteOptions& options = {}) {
  std::vector<int64_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  std::vector<int64_t> ids;
  std::vector<float> weights;
  for (int64_t route = 0; route < tokens * top_k; ++route) {
    const int64_t place = route % top_k % experts;
    std::swap(order[place], order[dice.roll(place, experts - 1)]);
    ids.push_back(order[place]);
    weights.push_back(dice.uniform(0.2F, 1));
  }
  return {top_k, ids, weights, options};
}

/// A copy of a matrix on a device.
class DeviceMatrix {
 public:
  DeviceMatrix(const Matrix& matrix, Device device)
      : bytes_(matrix.bytes, device), view_(matrix.view()) {
    view_.data = bytes_.data();
    view_.device = device;
  }

  const ConstMatrixView& view() const { return view_; }

 private:
  DeviceBytes bytes_;
  ConstMatrixView view_;
};

/// A layer on the device of the current path.
inline Moe moe_of(std::span<const Expert> experts, MoeOptions options = {}) {
  options.device = OnEachPath::device();
  return Moe(experts, options);
}

/// Runs a layer in just the workspace that it asks for.
inline Matrix run(const Moe& layer, const Matrix& x, const Routes& routes,
                  Executor& executor = openmp_executor()) {
  const Device device = layer.options().device;
  const DeviceMatrix ids(routes.ids, device);
  const DeviceMatrix weights(routes.weights, device);
  return run_guarded(
      device, x, layer.hidden_features(), layer.workspace_bytes(x.rows, routes.top_k()),
      [&](const ConstMatrixView& in, const MatrixView& out, std::span<std::byte> workspace) {
        layer.forward(in, {ids.view(), weights.view()}, out,
                      {.workspace = workspace, .executor = &executor});
      });
}

/// Whether the layer says that it rounds this call's inputs as its weights declare.
inline bool rounds_as_declared(const Moe& layer, const Matrix& x, const Routes& routes) {
  return layer.launch(x.rows, routes.top_k(), x.dtype).activations == Activations::Declared;
}

/// The reference's result for a layer of `experts`, with the rounding that the layer reports.
inline std::vector<double> expected_of(const Moe& layer, std::span<const Expert> experts,
                                       const Matrix& x, const Routes& routes) {
  MoeOptions options = layer.options();
  options.activations =
      rounds_as_declared(layer, x, routes) ? Activations::Declared : Activations::Wide;
  return reference::moe(experts, x.view(), routes.view(), options);
}

/// The error of a layer of `experts` against `expected_of`.
inline double error_of(std::span<const Expert> experts, const Matrix& x, const Routes& routes,
                       const MoeOptions& options = {}) {
  const Moe layer = moe_of(experts, options);
  return relative_error(run(layer, x, routes).values(), expected_of(layer, experts, x, routes));
}

/// The numerical contract's bounds on a whole layer over 64 tokens, by the precision of its inputs.
inline constexpr double kWideMoeTolerance = 1e-2;
inline constexpr double kEightBitMoeTolerance = 3e-2;
inline constexpr double kFourBitMoeTolerance = 6e-2;

/// The bound for experts of this scheme, at the precision that `Moe::launch` reports.
inline double moe_tolerance(const Scheme& scheme, Activations launched) {
  if (launched == Activations::Int8) return kEightBitMoeTolerance;
  if (launched == Activations::Wide || !scheme.input.is_quantized()) return kWideMoeTolerance;
  return scheme.input.type == InputFormat::Type::E2M1 ? kFourBitMoeTolerance
                                                      : kEightBitMoeTolerance;
}

}  // namespace sprat::test
