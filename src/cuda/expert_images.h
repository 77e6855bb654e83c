#pragma once

// Which images an expert has on a GPU.

#include <span>

#include "cuda/pack.h"
#include "sprat/expert.h"

namespace sprat::cuda {

/// Whether every expert's gate and up can be one image.
bool interleaves(std::span<const Expert> experts);

/// Gate, up and down; without gate where there is none, or where up's image has its rows too.
constexpr int image_count(bool is_gated, bool is_interleaved) {
  return is_gated && !is_interleaved ? 3 : 2;
}

/// `image` counts as in `image_count`.
ImageSource image_source(const Expert& expert, bool is_interleaved, int image);

}  // namespace sprat::cuda
