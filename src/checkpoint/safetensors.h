#pragma once

#include <filesystem>
#include <vector>

#include "sprat/tensor.h"

namespace sprat::checkpoint {

/// Maps a file and checks that its tensors tile its data exactly. Their `owner` is the
/// `MappedFile`.
std::vector<Tensor> read_safetensors(const std::filesystem::path& path);

/// The tensors of a folder's model.safetensors, or else of the shards that its index names.
std::vector<Tensor> read_model_tensors(const std::filesystem::path& folder);

}  // namespace sprat::checkpoint
