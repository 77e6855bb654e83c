#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "sprat/activations.h"
#include "sprat/device.h"
#include "sprat/file_head.h"
#include "sprat/scheme.h"

namespace sprat {

struct InspectOptions {
  Device device = Device::cpu();
  Activations activations = Activations::Auto;
  /// Ranks that share each layer. One of the two must be a multiple of the other: experts are dealt
  /// to `expert_parallel` groups of ranks, and cut between the ranks of a group.
  int tensor_parallel = 1;
  int expert_parallel = 1;
};

/// What a layer would run for a number of bf16 tokens.
struct KernelChoice {
  int64_t tokens = 0;
  Activations activations = Activations::Wide;
  std::string kernel;
};

/// Matrices of one scheme and shape whose names differ only in their numbers.
struct LayerGroup {
  std::string
      pattern;  ///< Such as "model.layers.*.mlp.up_proj" or "model.layers.{0-2,5}.mlp.up_proj".
  int64_t count = 0;
  Scheme scheme;  ///< Zero points and act-order are as the config declares them.
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t bytes = 0;  ///< Stored, for all of them.
  /// On the first rank, for one token and for many. None for embeddings and plain routers.
  std::vector<KernelChoice> kernels;
};

/// Bytes of weights on the first rank, which holds the most. The cache and activations come on top.
struct RankMemory {
  int64_t experts = 0;  ///< Packed.
  int64_t linear = 0;   ///< Packed.
  int64_t other = 0;    ///< Embeddings, norms, plain routers and the like, as stored.

  int64_t total() const { return experts + linear + other; }
};

struct Inspection {
  std::string dialect;  ///< Empty if the config is refused.
  std::string model_type;
  int64_t tensors = 0;
  int64_t bytes = 0;
  std::vector<LayerGroup> groups;
  int ranks = 1;
  RankMemory memory;
  /// Why sprat would not load the model. The rest then covers only what could be read.
  std::vector<std::string> refusals;
};

/// Describes a model from its config and headers. Kernels and packed sizes come from the layers'
/// own code, with nothing packed. Throws only for the options, or if there is no such folder.
Inspection inspect(const std::filesystem::path& folder, const InspectOptions& options = {});

/// The same for a model whose files are elsewhere. `name` stands for its folder in messages.
Inspection inspect_heads(const std::filesystem::path& name, FileHeads files,
                         const InspectOptions& options = {});

}  // namespace sprat
