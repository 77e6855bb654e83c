#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "sprat/activations.h"
#include "sprat/device.h"
#include "sprat/progress.h"

namespace sprat {

struct VerifyOptions {
  Device device = Device::cpu();
  Activations activations = Activations::Auto;
  /// The model that this one was made from.
  std::optional<std::filesystem::path> original{};
  Progress progress{};
};

/// A linear layer or a layer of experts against the fp64 reference, at its worst token count.
struct KernelCheck {
  std::string name;
  std::string kernel;
  double error = 0;  ///< Relative L2.
  double bound = 0;  ///< What the numerical contract allows.
};

/// A matrix against the original's, as relative L2 distances.
struct WeightError {
  std::string name;
  std::string scheme;
  double error = 0;
  /// What is left once each column and row has been rescaled to fit. AWQ and SmoothQuant move such
  /// factors between neighbouring layers, which changes the weights and not the model.
  double rescaled_error = 0;
};

struct Verification {
  std::string dialect;  ///< Empty if the config is refused.
  int64_t tensors = 0;
  int64_t bytes = 0;
  std::vector<KernelCheck> kernels;  ///< Nearest to its bound first.
  std::vector<WeightError> weights;  ///< Worst first; none without an original.
  /// Each names the file or tensor and the cause. The search stops after about 100.
  std::vector<std::string> faults;
};

/// Reads every tensor for damage and runs every layer against the reference, one at a time. Throws
/// only for the options, an original that cannot be opened, or if there is no such folder.
Verification verify(const std::filesystem::path& folder, const VerifyOptions& options = {});

}  // namespace sprat
