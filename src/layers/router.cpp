#include "sprat/router.h"

#include <array>

#include "core/moe_checks.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace sprat {

void route(const ConstMatrixView& logits, const RouterOptions& options, const MatrixView& ids,
           const MatrixView& weights, const RunContext& context) {
  const CallChecks checks{"router", logits.device};
  const int64_t top_k = ids.columns;
  check_router(checks, logits, options, top_k);
  checks.matrix("matrix of expert ids", read_only(ids), logits.rows, top_k, std::array{DType::I32});
  checks.matrix("matrix of routing weights", read_only(weights), logits.rows, top_k,
                std::array{DType::F32});
  if (logits.rows == 0) return;
  (logits.device.is_cuda() ? cuda::route : cpu::route)(logits, options, ids, weights, context);
}

}  // namespace sprat
