#pragma once

#include "cuda/prepare.h"
#include "cuda/stack.h"

namespace sprat::cuda {

/// Queues the fastest kernel that can do the job, whose source is `x`. Returns whether that kernel
/// writes token scales.
bool launch_preparation(const Gpu& gpu, const KernelSet& kernels, const Preparation& job,
                        const ConstMatrixView& x, InputPath path, Stream stream);

}  // namespace sprat::cuda
