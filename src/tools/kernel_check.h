#pragma once

#include <span>

#include "sprat/moe.h"
#include "sprat/verify.h"

namespace sprat::tools {

/// These pack a layer for the device, and run its kernels for few and for many tokens on random
/// bf16 inputs. The result is for the call that came nearest to its bound, and has no name.
KernelCheck check_linear(const Weight& weight, std::span<const float> bias,
                         const VerifyOptions& options);
KernelCheck check_moe(std::span<const Expert> experts, const MoeOptions& options);

/// Above 1 if the check failed; infinite for a result of NaN.
double share_of_bound(const KernelCheck& check);

}  // namespace sprat::tools
