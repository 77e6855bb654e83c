// MXFP4, as gpt-oss stores its stacked experts. An expert's share is
//
//     blocks  U8 [N, K / 32, 16]   E2M1 nibble pairs
//     scales  U8 [N, K / 32]       E8M0

#include "checkpoint/dialect.h"
#include "core/row_major_codes.h"

namespace sprat::checkpoint {
namespace {

class Mxfp4Reader final : public Reader {
 public:
  explicit Mxfp4Reader(const Declaration& /*config*/) {}

  std::optional<Draft> read(Module& module) const override {
    const Tensor blocks = module.take("blocks", DType::U8, {kAny, kAny, 16});
    Draft draft(Code::E2M1, blocks.shape[0], blocks.shape[1] * 32);
    draft.codes = row_major_codes(blocks, {.bits = 4, .row_bytes = draft.columns / 2});
    take_block_scales(module, draft, "scales", {1, 32}, kE8m0Scales);
    return draft;
  }
};

}  // namespace

Dialect mxfp4_dialect() {
  return {.name = "mxfp4",
          .declared_by = [](std::string_view method,
                            const Json& /*settings*/) { return method == "mxfp4"; },
          .open = make_reader<Mxfp4Reader>,
          .codes = {"blocks"}};
}

}  // namespace sprat::checkpoint
