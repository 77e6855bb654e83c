#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/faults.h"
#include "checkpoint/folder.h"
#include "sprat/tensor.h"

namespace sprat::checkpoint {

inline constexpr std::string_view kSingleFile = "model.safetensors";
inline constexpr std::string_view kIndexFile = "model.safetensors.index.json";

/// The format's own limit.
inline constexpr size_t kMaxHeaderBytes = 100'000'000;
inline constexpr size_t kMaxShards = 16'384;

/// What a header calls the type, such as "F8_E4M3".
std::string_view safetensors_name(DType dtype);

/// Checks that a file's tensors tile its data exactly. They are sorted by name and share its
/// `owner`, and have no data if only its head is there.
std::vector<Tensor> read_safetensors(const File& file);

/// The shards that a folder's index names, each of them inside it; none without an index.
std::vector<std::string> shard_names(const Folder& folder);

/// The tensors of a folder's model.safetensors, or else of the shards that its index names.
std::vector<Tensor> read_model_tensors(const Folder& folder, Faults faults = {});

}  // namespace sprat::checkpoint
