#pragma once

// Running a mixture of experts and a router on the device of the current path.

#include <vector>

#include "sprat/moe.h"
#include "sprat/router.h"
#include "support/layers.h"
#include "support/random_experts.h"

namespace sprat::test {

/// A copy of a matrix on a device.
class DeviceMatrix {
 public:
  DeviceMatrix(const Matrix& matrix, Device device)
      : bytes_(matrix.bytes, device), view_(matrix.view()) {
    view_.data = bytes_.data();
    view_.device = device;
  }

  const ConstMatrixView& view() const { return view_; }
  MatrixView output() const {
    return {bytes_.data(), view_.dtype, view_.rows, view_.columns, view_.device, view_.row_stride};
  }
  std::vector<uint8_t> read() const { return bytes_.read(); }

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
inline double error_of(const Moe& layer, std::span<const Expert> experts, const Matrix& x,
                       const Routes& routes) {
  return relative_error(run(layer, x, routes).values(), expected_of(layer, experts, x, routes));
}

inline double error_of(std::span<const Expert> experts, const Matrix& x, const Routes& routes,
                       const MoeOptions& options = {}) {
  return error_of(moe_of(experts, options), experts, x, routes);
}

inline std::vector<Expert> slices_of(std::span<const Expert> experts, Range intermediate) {
  std::vector<Expert> slices;
  slices.reserve(experts.size());
  for (const Expert& expert : experts) slices.push_back(expert.slice(intermediate));
  return slices;
}

/// The error of the sum over ranks that each hold the width between two of `cuts`.
inline double tensor_parallel_error(std::span<const Expert> experts, std::span<const int64_t> cuts,
                                    const Matrix& x, const Routes& routes,
                                    const Activation& activation = {}) {
  const MoeOptions options{.activations = Activations::Wide, .activation = activation};
  std::vector<double> sum(x.rows * x.columns);
  for (size_t rank = 0; rank + 1 < cuts.size(); ++rank) {
    const Moe layer = moe_of(slices_of(experts, {cuts[rank], cuts[rank + 1]}), options);
    add_to(sum, run(layer, x, routes).values());
  }
  return relative_error(sum, reference::moe(experts, x.view(), routes.view(), options));
}

/// The same over ranks that each hold an equal share of the experts, and see -1 for the rest.
inline double expert_parallel_error(std::span<const Expert> experts, int64_t ranks, const Matrix& x,
                                    const Routes& routes, const Activation& activation = {}) {
  const MoeOptions options{.activations = Activations::Wide, .activation = activation};
  const int64_t share = std::ssize(experts) / ranks;
  std::vector<double> sum(x.rows * x.columns);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    Routes local = routes;
    for (int64_t token = 0; token < x.rows; ++token) {
      for (int64_t slot = 0; slot < routes.top_k(); ++slot) {
        const int64_t id = routes.id(token, slot);
        local.set_id(token, slot, id / share == rank ? id % share : -1);
      }
    }
    add_to(sum, run(moe_of(experts.subspan(rank * share, share), options), x, local).values());
  }
  return relative_error(sum, reference::moe(experts, x.view(), routes.view(), options));
}

/// Runs the router, and expects it to leave the gaps between its outputs' rows alone. The
/// correction bias is in host memory.
inline Routes routes_for(const Matrix& logits, int64_t top_k, RouterOptions options = {}) {
  const Device device = OnEachPath::device();
  const auto count = static_cast<size_t>(logits.rows * top_k);
  Routes routes(top_k, std::vector<int64_t>(count, -1), std::vector<float>(count), {.gap = 1});
  const DeviceMatrix input(logits, device);
  const DeviceMatrix ids(routes.ids, device);
  const DeviceMatrix weights(routes.weights, device);
  std::optional<DeviceMatrix> bias;
  if (options.correction_bias != nullptr) {
    const std::span<const float> values(options.correction_bias, logits.columns);
    bias.emplace(Matrix(DType::F32, logits.columns, values), device);
    options.correction_bias = static_cast<const float*>(bias->view().data);
  }
  route(input.view(), options, ids.output(), weights.output());
  routes.ids.bytes = ids.read();
  routes.weights.bytes = weights.read();
  for (int64_t token = 0; token + 1 < logits.rows; ++token) {
    EXPECT_EQ(routes.id(token, top_k), -1);
    EXPECT_EQ(routes.weights.bytes[routes.weights.offset(token, top_k)], Matrix::kPoison);
  }
  return routes;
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
