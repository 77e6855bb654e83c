#pragma once

#include "cuda/plan.h"

namespace sprat::cuda {

/// Estimated microseconds for a plan. bench/cuda/plans.cu compares these with measurements.
double product_microseconds(const Gpu& gpu, const PackedShape& weight, const Demand& demand,
                            const Plan& plan);

/// Estimated microseconds of a small kernel that moves that many bytes.
double pass_microseconds(const Gpu& gpu, double bytes);

/// Estimated microseconds that the prepare stage adds.
double prepare_microseconds(const Gpu& gpu, const PackedShape& weight, int tokens);

}  // namespace sprat::cuda
