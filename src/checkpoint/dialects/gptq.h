#pragma once

#include "checkpoint/draft.h"

namespace sprat::checkpoint {

/// How `qzeros` relates to the true zero points.
enum class GptqZeros : uint8_t {
  AsStored,       ///< Version 2.
  FieldMinusOne,  ///< Version 1: each field is one less, and wraps.
  WordMinusOnes,  ///< The ones were subtracted from whole words, so a zero borrowed from the next.
  WordMinusThirds,  ///< 3 bits only: three constants, which are not all ones, were subtracted.
  Midpoint,         ///< Whatever is stored.
};

struct GptqLayout {
  Code code = Code::Int4;
  int64_t group_size = 0;
  GptqZeros zeros = GptqZeros::AsStored;
  bool symmetric = false;
  bool act_order = false;
};

Draft read_gptq(Module& module, const GptqLayout& layout);

}  // namespace sprat::checkpoint
