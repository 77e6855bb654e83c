#pragma once

#include "checkpoint/draft.h"

namespace sprat::checkpoint {

Draft read_awq_gemm(Module& module, int64_t group_size);

}  // namespace sprat::checkpoint
