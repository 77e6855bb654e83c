#include "checkpoint/dialect.h"

/// Every dialect, by the function in its file that describes it. One that is told by more than its
/// `quant_method` precedes those that it could be mistaken for.
#define SPRAT_DIALECTS(X) \
  X(w4afp8)               \
  X(modelopt)             \
  X(compressed_tensors)   \
  X(auto_round)           \
  X(awq)                  \
  X(gptq)                 \
  X(fp8)                  \
  X(mxfp4)                \
  X(w8a8_int8)

namespace sprat::checkpoint {

#define SPRAT_DECLARE(name) Dialect name##_dialect();
#define SPRAT_DESCRIBE(name) name##_dialect(),

SPRAT_DIALECTS(SPRAT_DECLARE)

const std::vector<Dialect>& dialects() {
  static const std::vector<Dialect> list{SPRAT_DIALECTS(SPRAT_DESCRIBE)};
  return list;
}

}  // namespace sprat::checkpoint
