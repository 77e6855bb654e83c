#include "tools/kernel_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <random>
#include <utility>

#include "core/arithmetic.h"
#include "core/small_floats.h"
#include "cuda/backend.h"
#include "sprat/linear.h"
#include "sprat/reference.h"

namespace sprat::tools {
namespace {

/// Enough for the kernels of long prompts. The reference is slow, so the tokens repeat a few.
constexpr int64_t kManyTokens = 128;
/// The bounds are for this many outputs or more, among which rounding errors average out.
constexpr int64_t kLeastLinearOutputs = 256;
constexpr int64_t kLeastMoeOutputs = 8192;
constexpr int64_t kCheckedRoutes = 2;

/// A matrix in host memory, and a copy of it on a device.
template <class T>
class Mirrored {
 public:
  Mirrored(std::vector<T> values, DType dtype, int64_t columns, Device device)
      : values_(std::move(values)), dtype_(dtype), columns_(columns), device_(device) {
    if (!device.is_cuda()) return;
    copy_ = allocate(bytes(), device);
    cuda::copy(copy_.get(), values_.data(), bytes(), device.index);
  }

  ConstMatrixView on_host(int64_t rows) const { return {values_.data(), dtype_, rows, columns_}; }

  template <class View = ConstMatrixView>
  View on_device(Range rows) {
    T* first = copy_ ? static_cast<T*>(copy_.get()) : values_.data();
    return {first + rows.begin * columns_, dtype_, rows.size(), columns_, device_};
  }

  const std::vector<T>& fetch() {
    if (copy_) cuda::copy(values_.data(), copy_.get(), bytes(), device_.index);
    return values_;
  }

 private:
  size_t bytes() const { return values_.size() * sizeof(T); }

  std::vector<T> values_;
  DType dtype_;
  int64_t columns_;
  Device device_;
  std::shared_ptr<void> copy_;
};

/// The inputs and outputs of a layer: `tokens` rows that repeat the first `distinct`.
struct Batch {
  Batch(int64_t distinct_rows, int64_t inputs, int64_t outputs, Device device)
      : distinct(distinct_rows),
        tokens(round_up(kManyTokens, distinct)),
        features(outputs),
        x(random_inputs(inputs), DType::BF16, inputs, device),
        y(std::vector<uint16_t>(tokens * outputs), DType::BF16, outputs, device) {}

  std::vector<uint16_t> random_inputs(int64_t width) const {
    std::minstd_rand random;
    std::normal_distribution<float> normal;
    std::vector<uint16_t> values(tokens * width);
    const int64_t period = distinct * width;
    std::generate_n(values.begin(), period, [&] { return float_to_bf16(normal(random)); });
    for (auto next = values.begin() + period; next != values.end(); next += period) {
      std::copy_n(values.begin(), period, next);
    }
    return values;
  }

  /// Of the first `rows` outputs, against those of the distinct inputs.
  double error(int64_t rows, const std::vector<double>& expected) {
    const std::vector<uint16_t>& found = y.fetch();
    double distance = 0;
    double norm = 0;
    for (int64_t first = 0; first < rows * features; first += std::ssize(expected)) {
      for (size_t i = 0; i < expected.size(); ++i) {
        const double difference = bf16_to_float(found[first + i]) - expected[i];
        distance += difference * difference;
        norm += expected[i] * expected[i];
      }
    }
    return distance == 0 ? 0 : std::sqrt(distance / norm);
  }

  int64_t distinct;
  int64_t tokens;
  int64_t features;
  Mirrored<uint16_t> x;
  Mirrored<uint16_t> y;
};

/// `Layer` adapts a linear layer or experts: see the two below.
template <class Layer>
KernelCheck worst_call(Layer& layer, Batch& batch, Device device) {
  const size_t bytes = layer.workspace_bytes(batch.tokens);
  const std::shared_ptr<void> workspace = allocate(bytes, device);
  const RunContext context{.workspace = {static_cast<std::byte*>(workspace.get()), bytes}};
  std::map<Activations, std::vector<double>> references;
  KernelCheck worst;
  for (const int64_t tokens : {int64_t{1}, batch.tokens}) {
    const int64_t rows = std::max(tokens, batch.distinct);
    for (int64_t first = 0; first < rows; first += tokens) {
      layer.forward({first, first + tokens}, context);
    }
    const auto [activations, kernel] = layer.launch(tokens);
    const Activations rounding =
        activations == Activations::Declared ? activations : Activations::Wide;
    std::vector<double>& expected = references[rounding];
    if (expected.empty()) expected = layer.reference(rounding);
    const KernelCheck call{"", kernel, batch.error(rows, expected), layer.bound(activations)};
    if (worst.kernel.empty() || share_of_bound(call) > share_of_bound(worst)) worst = call;
  }
  return worst;
}

struct CheckedLinear {
  size_t workspace_bytes(int64_t tokens) const { return layer.workspace_bytes(tokens); }
  void forward(Range rows, const RunContext& context) const {
    layer.forward(batch.x.on_device(rows), batch.y.on_device<MatrixView>(rows), context);
  }
  std::pair<Activations, std::string> launch(int64_t tokens) const {
    const Launch only = layer.launches(tokens).front();
    return {only.activations, only.kernel};
  }
  std::vector<double> reference(Activations rounding) const {
    return reference::linear(weight, batch.x.on_host(batch.distinct), rounding, bias);
  }
  static double bound(Activations activations) {
    return activations == Activations::Int8 ? 2e-2 : 5e-3;
  }

  const Weight& weight;
  std::span<const float> bias;
  Linear layer;
  Batch& batch;
};

struct CheckedMoe {
  size_t workspace_bytes(int64_t tokens) const {
    return layer.workspace_bytes(tokens, kCheckedRoutes);
  }
  void forward(Range rows, const RunContext& context) {
    layer.forward(batch.x.on_device(rows), {ids.on_device(rows), weights.on_device(rows)},
                  batch.y.on_device<MatrixView>(rows), context);
  }
  std::pair<Activations, std::string> launch(int64_t tokens) const {
    const MoeLaunch whole = layer.launch(tokens, kCheckedRoutes);
    return {whole.activations, whole.kernel};
  }
  std::vector<double> reference(Activations rounding) const {
    MoeOptions options = layer.options();
    options.activations = rounding;
    return reference::moe(experts, batch.x.on_host(batch.distinct),
                          {ids.on_host(batch.distinct), weights.on_host(batch.distinct)}, options);
  }
  double bound(Activations activations) const {
    if (activations == Activations::Wide) return 1e-2;
    const bool has_fp4_inputs = std::ranges::any_of(experts, [](const Expert& expert) {
      return expert.down.scheme().input.type == InputFormat::Type::E2M1;
    });
    return activations == Activations::Declared && has_fp4_inputs ? 6e-2 : 3e-2;
  }

  std::span<const Expert> experts;
  Moe layer;
  Batch& batch;
  Mirrored<int32_t> ids;
  Mirrored<float> weights;
};

}  // namespace

KernelCheck check_linear(const Weight& weight, std::span<const float> bias,
                         const VerifyOptions& options) {
  Batch batch(std::max<int64_t>(ceil_div(kLeastLinearOutputs, weight.rows()), 2), weight.columns(),
              weight.rows(), options.device);
  CheckedLinear layer{weight, bias, Linear(weight, {options.device, options.activations, bias}),
                      batch};
  return worst_call(layer, batch, options.device);
}

KernelCheck check_moe(std::span<const Expert> experts, const MoeOptions& options) {
  const int64_t count = std::ssize(experts);
  const int64_t hidden = experts.front().up.columns();
  Batch batch(std::max(ceil_div(kLeastMoeOutputs, hidden), count), hidden, hidden, options.device);
  std::vector<int32_t> ids;
  std::vector<float> weights;
  for (int64_t token = 0; token < batch.tokens; ++token) {
    for (int64_t route = 0; route < kCheckedRoutes; ++route) {
      ids.push_back(static_cast<int32_t>((token % batch.distinct + route) % count));
      weights.push_back(route == 0 ? 0.625F : 0.375F);
    }
  }
  CheckedMoe layer{experts,
                   Moe(experts, options),
                   batch,
                   {std::move(ids), DType::I32, kCheckedRoutes, options.device},
                   {std::move(weights), DType::F32, kCheckedRoutes, options.device}};
  return worst_call(layer, batch, options.device);
}

double share_of_bound(const KernelCheck& check) {
  return std::isnan(check.error) ? std::numeric_limits<double>::infinity()
                                 : check.error / check.bound;
}

}  // namespace sprat::tools
