// AWQ, as AutoAWQ writes it: GPTQ's names in other layouts, with 4 bits and true zero points.
//
//     version  qweight I32   qzeros I32   scales
//     gemm     [K, N / 8]    [G, N / 8]   [G, N]    nibbles interleaved along N
//     gemv     [N, K / 8]    [N, Z]       [N, 8Z]   bit streams along rows; 8Z is G, padded

#include "checkpoint/dialects/awq.h"

#include "checkpoint/code_sources.h"
#include "checkpoint/dialect.h"
#include "core/row_major_codes.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace {

Draft read_awq_gemv(Module& module, int64_t group_size) {
  Draft draft = take_codes(module, "qweight", DType::I32, Code::Int4);
  draft.scheme.group_size = group_size;
  // The producer's kernel reads zero points for 1024 inputs at a time.
  const int64_t multiple = group_size == 32 || group_size == 64 ? 128 / group_size : 1;
  const int64_t words = round_up(ceil_div(draft.groups(), 8), multiple);
  draft.zeros = row_major_codes(module.take("qzeros", DType::I32, {draft.rows, words}),
                                {.bits = 4, .row_bytes = 4 * words});
  draft.scales = {module.take("scales", kFloats, {draft.rows, 8 * words}), 0, 8 * words, 1};
  return draft;
}

class AwqReader final : public Reader {
 public:
  explicit AwqReader(const Declaration& config) {
    const Json bits = config["bits"].or_else(config["w_bit"]);
    if (bits.integer(4) != 4) bits.reject("4 bits");
    const Json group_size = config["group_size"].or_else(config["q_group_size"]);
    if (group_size) group_size_ = parse_group_size(group_size);
    const Json version =
        config["version"].or_else(config["checkpoint_format"]).or_else(config["format"]);
    gemv_ = version.keyword() == "gemv";
    if (!gemv_ && version.keyword("gemm") != "gemm") version.reject("gemm or gemv");
    if (config["backend"].keyword() == "llm-awq") config["backend"].reject("AutoAWQ's layouts");
  }

  std::optional<Draft> read(Module& module) const override {
    Draft draft = gemv_ ? read_awq_gemv(module, group_size_) : read_awq_gemm(module, group_size_);
    draft.scheme.zero_points = true;
    return draft;
  }

 private:
  int64_t group_size_ = 128;
  bool gemv_ = false;
};

}  // namespace

Draft read_awq_gemm(Module& module, int64_t group_size) {
  const Tensor packed = module.take("qweight", DType::I32, {kAny, kAny});
  Draft draft(Code::Int4, packed.shape[1] * 8, packed.shape[0]);
  draft.codes = interleaved_nibble_codes(packed);
  take_group_major_scales(module, draft, "scales", group_size);
  draft.zeros = interleaved_nibble_codes(
      module.take("qzeros", DType::I32, {draft.groups(), packed.shape[1]}));
  return draft;
}

Dialect awq_dialect() {
  return {.name = "awq",
          .declared_by =
              [](std::string_view method, const Json& settings) {
                return method == "awq" || method == "awq_marlin" ||
                       (method.empty() && settings["w_bit"]);
              },
          .open = make_reader<AwqReader>,
          .side_files = {"quant_config.json"},
          .codes = {"qweight"},
          .companions = {"qzeros"}};
}

}  // namespace sprat::checkpoint
