#include "sprat/moe.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <optional>
#include <utility>

#include "bindings.h"
#include "core/text.h"
#include "layer.h"
#include "sprat/router.h"

namespace sprat::python {
namespace {

using OptionalTensor = std::optional<nb::capsule>;

std::vector<float> bias_of(const OptionalTensor& bias) {
  const std::span<float> values = bias ? floats_of(*bias) : std::span<float>();
  return {values.begin(), values.end()};
}

void construct_expert(Expert* self, std::optional<Weight> gate, Weight up, Weight down,
                      const OptionalTensor& gate_bias, const OptionalTensor& up_bias,
                      const OptionalTensor& down_bias) {
  new (self) Expert{std::move(gate),    std::move(up),    std::move(down),
                    bias_of(gate_bias), bias_of(up_bias), bias_of(down_bias)};
}

void construct_hybrid_options(HybridOptions* self, std::optional<std::vector<int32_t>> gpu_experts,
                              int threads, std::vector<int> cores,
                              std::optional<int64_t> stream_from_tokens) {
  new (self) HybridOptions{.gpu_experts = std::move(gpu_experts),
                           .threads = {.threads = threads, .cores = std::move(cores)},
                           .stream_from_tokens = stream_from_tokens};
}

void construct_moe(Moe* self, const std::vector<Expert>& experts, const Activation& activation,
                   bool weight_on_input, double route_share, const HybridOptions& hybrid,
                   int device, std::string_view activations, const nb::callable& empty,
                   uintptr_t stream) {
  const MoeOptions options{device_of(device), parse_activations(activations),
                           activation,        weight_on_input,
                           route_share,       hybrid};
  const PackContext context = pack_context(empty, stream);
  const Unlocked unlocked;
  new (self) Moe(experts, options, context);
}

size_t try_forward_moe(const Moe& self, const nb::capsule& x, const nb::capsule& ids,
                       const nb::capsule& weights, const nb::capsule& y, uintptr_t stream,
                       uintptr_t workspace, size_t workspace_bytes) {
  const ConstMatrixView input = const_matrix_of(x);
  const Routing routing{const_matrix_of(ids), const_matrix_of(weights)};
  const MatrixView output = matrix_of(y);
  return run_if_room(
      self.options().device, self.workspace_bytes(input.rows, routing.ids.columns),
      run_context(stream, workspace, workspace_bytes),
      [&](const RunContext& context) { self.forward(input, routing, output, context); });
}

/// For a layer on a GPU.
uint64_t submit_moe(const Moe& self, const nb::capsule& x, const nb::capsule& ids,
                    const nb::capsule& weights, const nb::capsule& y, uintptr_t stream,
                    uintptr_t workspace, size_t workspace_bytes) {
  const ConstMatrixView input = const_matrix_of(x);
  const Routing routing{const_matrix_of(ids), const_matrix_of(weights)};
  const MatrixView output = matrix_of(y);
  const Unlocked unlocked;
  return self.submit(input, routing, output, run_context(stream, workspace, workspace_bytes));
}

int64_t fit_experts(const std::vector<std::tuple<Expert, int64_t, Activation>>& listed, int device,
                    size_t bytes, int64_t tokens, int64_t top_k) {
  std::vector<ExpertLayerSize> layers;
  layers.reserve(listed.size());
  for (const auto& [largest, experts, activation] : listed)
    layers.push_back({largest, experts, activation});
  return experts_that_fit(layers, device_of(device), bytes, tokens, top_k);
}

void route_tokens(const nb::capsule& logits, const OptionalTensor& correction_bias,
                  const nb::capsule& ids, const nb::capsule& weights, uintptr_t stream,
                  std::string_view scoring, int groups, int top_groups, int group_score_terms,
                  bool renormalize, float scale) {
  const ConstMatrixView input = const_matrix_of(logits);
  RouterOptions options{parse_scoring(scoring), nullptr,     groups, top_groups,
                        group_score_terms,      renormalize, scale};
  if (correction_bias) {
    const ConstMatrixView bias = const_matrix_of(*correction_bias);
    if (bias.dtype != DType::F32 || bias.rows != 1 || bias.columns != input.columns ||
        bias.device != input.device) {
      fail("router: the correction bias is {} [{}, {}] on {}, needed float32 [{}] on {}",
           to_string(bias.dtype), bias.rows, bias.columns, to_string(bias.device), input.columns,
           to_string(input.device));
    }
    options.correction_bias = static_cast<const float*>(bias.data);
  }
  const MatrixView chosen = matrix_of(ids);
  const MatrixView factors = matrix_of(weights);
  const Unlocked unlocked;
  route(input, options, chosen, factors, run_context(stream, 0, 0));
}

}  // namespace

void bind_moe(nb::module_& module) {
  module.attr("MOST_ROUTES") = kMostRoutes;

  nb::class_<Activation>(module, "Activation")
      .def_static("parse", parse_activation, "name"_a)
      .def_prop_ro("name", [](const Activation& self) { return to_string(self.kind); })
      .def_rw("limit", &Activation::limit)
      .def_rw("alpha", &Activation::alpha)
      .def_rw("beta", &Activation::beta)
      .def_rw("linear_beta", &Activation::linear_beta);

  nb::class_<Expert>(module, "Expert")
      .def("__init__", construct_expert, "gate"_a.none(), "up"_a, "down"_a, "gate_bias"_a.none(),
           "up_bias"_a.none(), "down_bias"_a.none())
      .def_ro("gate", &Expert::gate, nb::rv_policy::copy)
      .def_ro("up", &Expert::up, nb::rv_policy::copy)
      .def_ro("down", &Expert::down, nb::rv_policy::copy)
      .def_ro("gate_bias", &Expert::gate_bias)
      .def_ro("up_bias", &Expert::up_bias)
      .def_ro("down_bias", &Expert::down_bias)
      .def(
          "slice",
          [](const Expert& self, int64_t begin, int64_t end) { return self.slice({begin, end}); },
          "begin"_a, "end"_a);

  nb::class_<HybridOptions>(module, "HybridOptions")
      .def("__init__", construct_hybrid_options, "gpu_experts"_a.none(), "threads"_a, "cores"_a,
           "stream_from_tokens"_a.none())
      .def("__deepcopy__", [](const HybridOptions& self, nb::handle /*memo*/) { return self; });

  nb::class_<HybridUsage>(module, "HybridUsage")
      .def_ro("routes", &HybridUsage::routes)
      .def_ro("cpu_calls", &HybridUsage::cpu_calls)
      .def_ro("cpu_seconds", &HybridUsage::cpu_seconds);

  module.def("experts_that_fit", fit_experts, "layers"_a, "device"_a, "bytes"_a, "tokens"_a,
             "top_k"_a);

  nb::class_<Moe>(module, "Moe")
      .def("__init__", construct_moe, "experts"_a, "activation"_a, "weight_on_input"_a,
           "route_share"_a, "hybrid"_a, "device"_a, "activations"_a, "empty"_a, "stream"_a)
      .def_prop_ro("hidden_features", &Moe::hidden_features)
      .def_prop_ro("intermediate_features", &Moe::intermediate_features)
      .def_prop_ro("nbytes", &Moe::nbytes)
      .def_prop_ro("host_nbytes", &Moe::host_nbytes)
      .def("gpu_experts", &Moe::gpu_experts, WithoutGil())
      .def("usage", &Moe::usage, WithoutGil())
      .def("check", &Moe::check)
      .def("defer_to", &Moe::defer_to, "next"_a, "routes"_a, WithoutGil())
      .def(
          "rebalance",
          [](Moe& self, int64_t most_moves, const nb::callable& empty) {
            const Allocator allocator = allocator_of(empty);
            const Unlocked unlocked;
            return self.rebalance(most_moves, allocator);
          },
          "most_moves"_a, "empty"_a)
      .def(
          "launch",
          [](const Moe& self, int64_t tokens, int64_t top_k, std::string_view dtype) {
            const Unlocked unlocked;  // `rebalance` allocates under the layer's lock.
            const MoeLaunch launch = self.launch(tokens, top_k, parse_dtype(dtype));
            return std::pair(to_string(launch.activations), launch.kernel);
          },
          "tokens"_a, "top_k"_a, "dtype"_a)
      // No argument names: nanobind then dispatches these by its fastest route.
      .def("workspace_bytes", &Moe::workspace_bytes)
      .def("try_forward", try_forward_moe)
      .def("submit", submit_moe)
      .def(
          "collect",
          [](const Moe& self, uint64_t ticket, uintptr_t stream) {
            self.collect(ticket, std::bit_cast<Stream>(stream));
          },
          WithoutGil());

  module.def("route", route_tokens, "logits"_a, "correction_bias"_a.none(), "ids"_a, "weights"_a,
             "stream"_a, "scoring"_a, "groups"_a, "top_groups"_a, "group_score_terms"_a,
             "renormalize"_a, "scale"_a);
}

}  // namespace sprat::python
