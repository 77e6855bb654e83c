#pragma once

#include <span>
#include <vector>

#include "sprat/activations.h"
#include "sprat/tensor.h"
#include "sprat/weight.h"

/// Slow and obviously right: the oracle that kernels are checked against.
namespace sprat::reference {

/// x W^T + bias in fp64, row-major [tokens, rows]. `x` is in host memory. With `Declared`, the
/// input is first rounded as the weight declares; `Wide` leaves it as it is.
std::vector<double> linear(const Weight& weight, const ConstMatrixView& x,
                           Activations activations = Activations::Wide,
                           std::span<const float> bias = {});

}  // namespace sprat::reference
