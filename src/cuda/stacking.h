#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "cuda/stack.h"

namespace sprat::cuda {

/// Packs `count` images onto the GPU, as a stack for each shape among them. `source` is called from
/// several threads.
std::vector<std::unique_ptr<Stack>> stack_images(size_t count,
                                                 const std::function<ImageSource(size_t)>& source,
                                                 const Gpu& gpu, const PackContext& context);

}  // namespace sprat::cuda
