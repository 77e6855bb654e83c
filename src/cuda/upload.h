#pragma once

#include <span>
#include <vector>

#include "cuda/pack.h"
#include "sprat/context.h"

namespace sprat::cuda {

struct Upload {
  const Packer* packer;
  std::byte* image;  ///< On the current GPU.
};

/// Packs the images on the context's threads, straight into a pinned buffer, and copies them from
/// there. They have arrived when this returns. Returns the places in `uploads` of those whose
/// scales have to be widened, and which are not whole.
std::vector<size_t> upload(std::span<const Upload> uploads, const PackContext& context);

}  // namespace sprat::cuda
