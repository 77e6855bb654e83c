#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "sprat/executor.h"
#include "sprat/progress.h"

namespace sprat {

/// Another scheme for the modules whose whole name matches a shell pattern, such as "*.down_proj".
struct SchemeOverride {
  std::string pattern;
  std::string scheme;
};

struct QuantizeOptions {
  /// One that `parse_scheme` knows, or "bf16", which also dequantizes any dialect.
  std::string scheme;
  std::vector<SchemeOverride> overrides{};  ///< The first that matches wins.
  int64_t shard_bytes = 5'000'000'000;      ///< A shard is larger only if one layer is.
  Progress progress{};
  Executor* executor = &openmp_executor();
};

/// How many matrices were written in one scheme for one reason.
struct SchemeCount {
  std::string scheme;
  std::string reason;  ///< "default", "override", or why they were left as stored.
  int64_t matrices = 0;
};

struct QuantizeReport {
  std::vector<SchemeCount> schemes;
  std::vector<std::string> files;
  int64_t input_bytes = 0;  ///< Of tensors.
  int64_t output_bytes = 0;
  std::vector<std::string> warnings{};  ///< Of engines that would misread the output.
};

/// Writes a model again as a compressed-tensors checkpoint, or as a plain one if all of it is bf16,
/// with its tokenizer's files. It holds only a few megabytes of weights at a time. `out` must not
/// exist, and appears only once it is complete and on disk.
QuantizeReport quantize_model(const std::filesystem::path& folder, const std::filesystem::path& out,
                              const QuantizeOptions& options);

}  // namespace sprat
