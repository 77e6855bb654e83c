// GPTQ, as AutoGPTQ, GPTQModel and Optimum write it. For N rows, K columns, G groups and b bits:
//
//     qweight  I32 [K b / 32, N]   a bit stream down each column
//     qzeros   I32 [G, N b / 32]   a bit stream along each row
//     scales       [G, N]
//     g_idx    I32 [K]             optional
//
// With `checkpoint_format: marlin`, `B` I32 [K / 16, 2N] and `s` [G, N] are in that kernel's order.

#include "checkpoint/dialects/gptq.h"

#include <array>
#include <charconv>
#include <cstring>

#include "checkpoint/code_sources.h"
#include "checkpoint/dialect.h"
#include "checkpoint/patterns.h"
#include "core/marlin_order.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace {

std::shared_ptr<const CodeSource> gptq_zeros(Tensor stored, int bits, GptqZeros kind) {
  if (kind == GptqZeros::Midpoint) return nullptr;
  const uint32_t mask = (1U << bits) - 1;
  const uint32_t field_offset = kind == GptqZeros::FieldMinusOne ? 1 : 0;
  std::array<uint32_t, 3> word_offsets{};
  if (kind == GptqZeros::WordMinusOnes) word_offsets.fill(0xFFFFFFFF / mask);
  if (kind == GptqZeros::WordMinusThirds) word_offsets = {0x24924924, 0x92492492, 0x49249249};
  const int64_t words = stored.shape[1];
  return formula_codes(std::move(stored), [=](const std::byte* data, int64_t row, int64_t group) {
    const auto word = [&](int64_t i) {
      return word_at(data, group * words + i) + word_offsets[i % 3];
    };
    return (stream_field(row, bits, word) + field_offset) & mask;
  });
}

std::shared_ptr<const CodeSource> marlin_codes(Tensor stored) {
  using marlin::kTileColumns, marlin::kTileFields, marlin::kTileRows;
  static constexpr auto kFieldOf = [] {
    std::array<uint16_t, kTileFields> field_of{};
    for (int field = 0; field < kTileFields; ++field)
      field_of[marlin::code_source(field, 4)] = field;
    return field_of;
  }();
  const int64_t tiles_per_line = stored.shape[1] * 8 / kTileFields;
  return formula_codes(
      std::move(stored), [=](const std::byte* data, uint64_t row, uint64_t column) {
        const uint64_t tile = column / kTileColumns * tiles_per_line + row / kTileRows;
        const uint64_t field =
            tile * kTileFields + kFieldOf[row % kTileRows * kTileColumns + column % kTileColumns];
        return (static_cast<uint8_t>(data[field / 2]) >> (field % 2 * 4)) & 15;
      });
}

void unpermute_marlin_scales(StoredWeight& weight) {
  Tensor& stored = weight.scales.tensor;
  const bool grouped = stored.shape[0] > 1;
  const int64_t size = size_of(stored.dtype);
  std::vector<std::byte> natural(stored.nbytes());
  for (int64_t p = 0; p < stored.elements(); ++p) {
    const int64_t home = grouped ? marlin::group_scale_source(p) : marlin::row_scale_source(p);
    std::memcpy(&natural[home * size], stored.data + p * size, size);
  }
  const Tensor copy = Tensor::owning(stored.dtype, stored.shape, std::move(natural));
  stored.data = copy.data;
  stored.owner = copy.owner;
}

Draft read_marlin(Module& module, const GptqLayout& layout) {
  const Tensor packed = module.take("B", DType::I32, {kAny, kAny});
  if (packed.shape[1] % 128 != 0)
    reject(packed, "[inputs / 16, 2 * outputs] in tiles of 64 outputs");
  if (layout.code != Code::Int4) fail("{}: Marlin weights on disk have 4 bits", module.name());
  Draft draft(Code::Int4, packed.shape[1] / 2, packed.shape[0] * 16);
  draft.codes = marlin_codes(packed);
  take_group_major_scales(module, draft, "s", layout.group_size);
  draft.deferred.emplace_back(unpermute_marlin_scales);
  return draft;
}

/// The major version of GPTQModel, if that wrote the checkpoint.
std::optional<int> gptqmodel_version(const Json& quantizers) {
  constexpr std::string_view kPrefix = "gptqmodel:";
  for (const Json& quantizer : quantizers.items()) {
    const std::string name = quantizer.keyword();
    if (!name.starts_with(kPrefix)) continue;
    int major = 0;
    std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), major);
    return major;
  }
  return std::nullopt;
}

/// Nothing in the tensors tells version 1 from version 2, so every mention has to agree.
bool is_version_2(const Declaration& config) {
  std::optional<bool> version_2;
  for (const Json& source : config.sources) {
    for (const Json& format : {source["checkpoint_format"], source["format"]}) {
      if (!format) continue;
      const std::string name = format.keyword();
      if (name != "gptq" && name != "gptq_v2" && name != "marlin") {
        format.reject("gptq, gptq_v2 or marlin");
      }
      if (version_2 == (name != "gptq_v2")) format.reject("the same format in every config file");
      version_2 = name == "gptq_v2";
    }
  }
  return version_2.value_or(false);
}

class GptqReader final : public Reader {
 public:
  explicit GptqReader(const Declaration& config)
      : version_2_(is_version_2(config)),
        gptqmodel_(gptqmodel_version(config["meta"]["quantizer"])) {
    const std::string pack_dtype = config["pack_dtype"].keyword("int32");
    if (pack_dtype != "int32" && pack_dtype != "torch.int32") config["pack_dtype"].reject("int32");
    refuse_if_set(config["rotation"], "rotated weights");
    refuse_if_set(config["adapter"], "low-rank adapters");
    usual_ = layout_of(config, config.sources.front());
    for (const Json& rule : config["dynamic"].members()) {
      // A module that "-:" excludes has a plain weight, and never comes here.
      std::string_view pattern = rule.key();
      if (pattern.starts_with("-:")) continue;
      patterns_.add(pattern.substr(pattern.starts_with("+:") ? 2 : 0), rule);
      overrides_.push_back(layout_of(config, rule));
    }
  }

  std::optional<Draft> read(Module& module) const override {
    const std::optional<size_t> rule = patterns_.first_match(module.name());
    const GptqLayout& layout = rule ? overrides_[*rule] : usual_;
    return module.has("B") ? read_marlin(module, layout) : read_gptq(module, layout);
  }

 private:
  GptqLayout layout_of(const Declaration& config, const Json& overrides) const {
    const auto setting = [&](std::string_view key) { return overrides[key].or_else(config[key]); };
    const Code code = parse_bits(setting("bits"));
    const bool symmetric = setting("sym").boolean(false);
    return {.code = code,
            .group_size = setting("group_size") ? parse_group_size(setting("group_size")) : 0,
            .zeros = zeros_of(code, symmetric),
            .symmetric = symmetric,
            .act_order =
                setting("desc_act").boolean(false) && !setting("static_groups").boolean(false)};
  }

  GptqZeros zeros_of(Code code, bool symmetric) const {
    using enum GptqZeros;
    if (version_2_) return AsStored;
    if (code != Code::Int3) return gptqmodel_ ? WordMinusOnes : FieldMinusOne;
    if (symmetric) return Midpoint;  // Right even if the producer's name was lost.
    return gptqmodel_ && *gptqmodel_ < 7 ? WordMinusThirds : FieldMinusOne;
  }

  bool version_2_;
  std::optional<int> gptqmodel_;
  GptqLayout usual_;
  Patterns patterns_{Patterns::Anchor::Start};
  std::vector<GptqLayout> overrides_;
};

}  // namespace

Draft read_gptq(Module& module, const GptqLayout& layout) {
  const int bits = bits_of(layout.code);
  const Tensor packed = module.take("qweight", DType::I32, {kAny, kAny});
  const int64_t columns =
      module.has("g_idx") ? module.peek("g_idx").elements() : packed.shape[0] * 32 / bits;
  if (packed.shape[0] != ceil_div(columns * bits, 32)) {
    reject(packed,
           text("{} rows for {} inputs of {} bits", ceil_div(columns * bits, 32), columns, bits));
  }
  Draft draft(layout.code, packed.shape[1], columns);
  draft.codes = transposed_codes(packed, bits);
  take_group_major_scales(module, draft, "scales", layout.group_size);
  take_group_index(module, draft, "g_idx", layout.act_order);
  draft.zeros = gptq_zeros(
      module.take("qzeros", DType::I32, {draft.groups(), ceil_div(draft.rows * bits, 32)}), bits,
      layout.zeros);
  draft.scheme.zero_points = !layout.symmetric;
  return draft;
}

Dialect gptq_dialect() {
  return {.name = "gptq",
          .declared_by =
              [](std::string_view method, const Json& settings) {
                return method == "gptq" || method == "gptq_marlin" ||
                       (method.empty() && settings["bits"]);
              },
          .open = make_reader<GptqReader>,
          .side_files = {"quantize_config.json"},
          .codes = {"qweight", "B"},
          .companions = {"qzeros", "g_idx"}};
}

}  // namespace sprat::checkpoint
