#pragma once

#include "cuda/plan.h"

namespace sprat::cuda {

/// Estimated microseconds for a plan. bench/cuda/plans.cu compares these with measurements.
double product_microseconds(const Gpu& gpu, const PackedShape& weight, int tokens,
                            const Plan& plan);

/// Estimated microseconds that the prepare stage adds.
double prepare_microseconds(const Gpu& gpu, const PackedShape& weight, int tokens);

}  // namespace sprat::cuda
