#pragma once

// Which images an expert has on a GPU, and how a layer's images are stacked.

#include <memory>
#include <span>
#include <vector>

#include "cuda/stack.h"
#include "sprat/expert.h"

namespace sprat::cuda {

/// Whether every expert's gate and up can be one image.
bool interleaves(std::span<const Expert> experts);

/// Gate, up and down; without gate where there is none, or where up's image has its rows too.
constexpr int image_count(bool is_gated, bool is_interleaved) {
  return is_gated && !is_interleaved ? 3 : 2;
}

struct ImageSource {
  Segment segment;
  std::vector<float> bias;
  RowOrder order = RowOrder::Natural;

  PackedImage pack(Executor& executor) const { return pack_image(segment, bias, executor, order); }
};

/// `image` counts as in `image_count`.
ImageSource image_source(const Expert& expert, bool is_interleaved, int image);

/// Packs that image of each expert, and stacks those of one shape.
std::vector<std::unique_ptr<Stack>> stack_images(std::span<const Expert> experts,
                                                 bool is_interleaved, int image, const Gpu& gpu,
                                                 const PackContext& context);

}  // namespace sprat::cuda
