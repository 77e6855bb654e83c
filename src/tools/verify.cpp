#include "sprat/verify.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "checkpoint/expert_layers.h"
#include "core/text.h"
#include "tools/completeness.h"
#include "tools/damage.h"
#include "tools/inventory.h"
#include "tools/kernel_check.h"
#include "tools/pacer.h"
#include "tools/weight_error.h"

namespace sprat {
namespace tools {
namespace {

/// Experts are packed this many at a time, so that a layer of any size fits.
constexpr size_t kExpertsAtOnce = 8;
/// Two bits leave about 0.5, and unrelated weights nearly 1.
constexpr double kMostRescaledError = 0.8;
/// Smoothing may scale a few columns by more, but not a whole matrix. A global scale that is lost
/// or inverted scales it by thousands.
constexpr double kMostNormRatio = 100;

/// Names a matrix by its place, since experts go by several names.
std::string place_of_expert(const std::string& prefix, size_t expert, size_t role) {
  return text("{}.{}/{}", prefix, expert, role);
}

/// Calls `visit(place, matrix)` for every matrix.
template <class Visitor>
void for_each_place(const Inventory& model, const Visitor& visit) {
  for (const Matrix& matrix : model.linears) visit(matrix.name, matrix);
  for (const auto& [prefix, experts] : model.expert_layers) {
    for (size_t expert = 0; expert < experts.size(); ++expert) {
      for (size_t role = 0; role < experts[expert].size(); ++role) {
        const Matrix& matrix = experts[expert][role];
        if (!matrix.name.empty()) visit(place_of_expert(prefix, expert, role), matrix);
      }
    }
  }
}

/// As [outputs, inputs], however it is stored.
AppliedMatrix applied(const Inventory& model, const Matrix& matrix) {
  return {model.catalog->weight(matrix.name),
          is_plain(matrix.outline.scheme.code) && is_conv1d(model.config(), matrix.name)};
}

std::vector<const Inventory*> both(const Inventory& model, const Inventory* original) {
  if (original == nullptr) return {&model};
  return {&model, original};
}

class Verifier {
 public:
  Verifier(const Inventory& model, const Inventory* original, const VerifyOptions& options,
           Faults faults, Verification& result)
      : model_(model),
        catalog_(*model.catalog),
        original_(original),
        options_(options),
        faults_(faults),
        result_(result),
        pacer_(both(model, original),
               model.bytes + (original == nullptr ? 0 : kComparingPasses * original->bytes),
               options.progress, openmp_executor()) {}

  void run() {
    faults_.attempt([&] { check_blocks(model_); });
    for (const auto& entry : catalog_.cache_scales()) {
      faults_.attempt([&] { catalog_.kv_scales(entry.first); });
    }
    for (const Tensor* tensor : model_.others) faults_.attempt([&] { scan(*tensor); });
    for (const Matrix& matrix : model_.linears) faults_.attempt([&] { check(matrix); });
    for (const ExpertMatrices& layer : model_.expert_layers) faults_.attempt([&] { check(layer); });
    if (original_ != nullptr) compare();
    pacer_.finish();
  }

 private:
  void scan(const Tensor& tensor) {
    pacer_.for_each_band(tensor.elements(), 1, tensor.nbytes(),
                         [&](Range band) { check_values(tensor, band); });
  }

  void scan(const Weight& weight) {
    pacer_.for_each_band(weight.rows(), 1, weight.nbytes(),
                         [&](Range band) { AppliedMatrix{weight}.read(band); });
  }

  /// Packing finds bad codes and scales, but takes unquantized values as they are.
  void scan_if_plain(const Weight& weight) {
    if (is_plain(weight.scheme().code)) return scan(weight);
    pacer_.advance(weight.nbytes());
  }

  void check(const Matrix& matrix) {
    const Weight weight = catalog_.weight(matrix.name);
    std::vector<float> bias = catalog_.bias(matrix.name);
    check_is_filled(weight, matrix.role);
    if (matrix.role == Role::Table) return scan(weight);
    scan_if_plain(weight);
    if (std::ssize(bias) != weight.rows()) bias.clear();  // Of a matrix stored transposed.
    record(matrix.name, check_linear(weight, bias, options_));
  }

  void check(const ExpertMatrices& stored) {
    const ExpertLayer layer = checkpoint::read_expert_layer(catalog_, stored.prefix);
    MoeOptions options;
    options.device = options_.device;
    options.activations = options_.activations;
    options.activation = layer.activation;
    options.weight_on_input = layer.weight_on_input;
    KernelCheck worst;
    for (size_t first = 0; first < layer.experts.size(); first += kExpertsAtOnce) {
      const auto some = std::span(layer.experts)
                            .subspan(first, std::min(kExpertsAtOnce, layer.experts.size() - first));
      for (const Expert& expert : some) {
        for (const Weight* weight :
             {expert.gate ? &*expert.gate : nullptr, &expert.up, &expert.down}) {
          if (weight == nullptr) continue;
          check_is_filled(*weight);
          scan_if_plain(*weight);
        }
      }
      const KernelCheck part = check_moe(some, options);
      if (first == 0 || share_of_bound(part) > share_of_bound(worst)) worst = part;
    }
    record(stored.prefix, worst);
  }

  void record(const std::string& name, KernelCheck check) {
    check.name = name;
    result_.kernels.push_back(check);
    if (share_of_bound(check) <= 1) return;
    fail("{}: the kernel '{}' is {:.2g} away from the reference, over the bound of {:.2g}", name,
         check.kernel, check.error, check.bound);
  }

  void compare() {
    std::unordered_map<std::string, const Matrix*> originals;
    for_each_place(*original_, [&](const std::string& place, const Matrix& matrix) {
      originals[place] = &matrix;
    });
    for_each_place(model_, [&](const std::string& place, const Matrix& matrix) {
      faults_.attempt([&] {
        const auto twin = originals.extract(place);
        if (twin) return compare(matrix, *twin.mapped());
        if (matrix.role == Role::Head && has_tied_head(*original_)) return;
        fail("{}: the original has no such matrix", matrix.name);
      });
    });
    const ExpectedParts expected(model_);
    for_each_place(*original_, [&](const std::string& place, const Matrix& matrix) {
      faults_.attempt([&] {
        if (!originals.contains(place) || !expected.contains(matrix)) return;
        fail("{}: this matrix of the original is missing", matrix.name);
      });
    });
    compare_others(model_, *original_, faults_);
  }

  void compare(const Matrix& matrix, const Matrix& twin) {
    const auto [found, norm_ratio] =
        weight_error(applied(model_, matrix), applied(*original_, twin), pacer_);
    result_.weights.push_back(found);
    if (found.rescaled_error > kMostRescaledError) {
      fail("{}: does not resemble the original's matrix; the relative error is {:.2f}", matrix.name,
           found.error);
    }
    if (norm_ratio > kMostNormRatio || norm_ratio < 1 / kMostNormRatio) {
      fail("{}: its norm is {:.3g} times the original's, so a scale is wrong", matrix.name,
           norm_ratio);
    }
    compare_biases(model_, matrix, *original_, twin);
  }

  const Inventory& model_;
  const Catalog& catalog_;
  const Inventory* original_;
  const VerifyOptions& options_;
  Faults faults_;
  Verification& result_;
  Pacer pacer_;
};

}  // namespace
}  // namespace tools

Verification verify(const std::filesystem::path& folder, const VerifyOptions& options) {
  kernel_path(options.device);  // A device that cannot be used is no fault of the model.
  const checkpoint::Folder source(folder);
  tools::Inventory original;
  if (options.original) original.read(checkpoint::Folder(*options.original));

  Verification result;
  tools::Inventory model;
  result.faults = tools::faults_found_by([&](tools::Faults faults) {
    model.read(source, faults);
    if (!model.catalog) return;
    tools::Verifier(model, options.original ? &original : nullptr, options, faults, result).run();
  });
  result.dialect = model.dialect;
  result.tensors = model.tensors;
  result.bytes = model.bytes;
  std::ranges::stable_sort(result.kernels, std::greater{}, tools::share_of_bound);
  std::ranges::stable_sort(result.weights, std::greater{}, &WeightError::error);
  return result;
}

}  // namespace sprat
