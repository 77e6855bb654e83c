#include "checkpoint/draft.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "checkpoint/code_sources.h"
#include "core/arithmetic.h"
#include "core/row_major_codes.h"
#include "core/stored_weight.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace {

Tensor as_scales(Tensor tensor) {
  if (tensor.dtype == DType::U8) tensor.dtype = DType::E8M0;
  return tensor;
}

/// The rows of each part of a module that was fused on disk; one part for any other.
std::vector<int64_t> fused_parts(const Module& module, int64_t rows) {
  const std::string_view leaf = leaf_of(module.name());
  if (leaf == "gate_up_proj" && rows % 2 == 0) return {rows / 2, rows / 2};
  if (leaf != "qkv_proj") return {rows};
  const Json& config = module.model().config;
  const int64_t heads = config["num_attention_heads"].integer(0);
  const int64_t kv_heads = config["num_key_value_heads"].integer(heads);
  if (std::min(heads, kv_heads) < 1 || std::max(heads, kv_heads) > rows) return {rows};
  const auto [head_rows, left_over] = std::div(rows, heads + 2 * kv_heads);
  if (left_over != 0) return {rows};
  return {heads * head_rows, kv_heads * head_rows, kv_heads * head_rows};
}

/// One value, or one for each fused part. `parts` receives the rows that each covers.
Tensor take_part_values(Module& module, const Draft& draft, std::string_view suffix,
                        std::vector<int64_t>& parts) {
  parts = {draft.rows};
  if (module.peek(suffix).elements() != 1) parts = fused_parts(module, draft.rows);
  return module.take_vector(suffix, kFloats, std::ssize(parts));
}

std::vector<float> factors_of(const Tensor& tensor, Applied applied) {
  std::vector<float> factors = positive_values(tensor);
  if (applied == Applied::Dividing) {
    for (float& factor : factors) factor = 1 / factor;
  }
  return factors;
}

/// Fused parts share their input, so the largest of their scales serves them all.
void take_input_scale(Module& module, Draft& draft, std::string_view suffix, Applied applied) {
  std::vector<int64_t> parts;
  draft.deferred.emplace_back(
      [applied, scale = take_part_values(module, draft, suffix, parts)](StoredWeight& weight) {
        weight.scheme.input.scale = std::ranges::max(factors_of(scale, applied));
      });
}

}  // namespace

Draft::Draft(Code code, int64_t row_count, int64_t column_count) {
  scheme.code = code;
  rows = row_count;
  columns = column_count;
}

int64_t Draft::groups() const { return group_count(*this); }

StoredWeight Draft::finish() && {
  for (const auto& step : deferred) step(*this);
  return std::move(static_cast<StoredWeight&>(*this));
}

Draft take_codes(Module& module, std::string_view suffix, DType dtype, Code code) {
  Tensor matrix = module.take(suffix, dtype, {kAny, kAny});
  const bool transposed = module.is_transposed();
  const int bits = bits_of(code);
  const bool is_signed = dtype == DType::I8 && is_integer(code);
  if (transposed && is_signed) reject(matrix, "signed codes stored as [outputs, inputs]");
  const int64_t row_bytes = matrix.shape[transposed ? 0 : 1] * size_of(dtype);
  Draft draft(code, matrix.shape[transposed ? 1 : 0], row_bytes * 8 / bits);
  draft.codes =
      transposed ? transposed_codes(std::move(matrix), bits)
                 : row_major_codes(std::move(matrix),
                                   {.bits = bits, .row_bytes = row_bytes, .is_signed = is_signed});
  return draft;
}

Draft take_plain(Module& module) {
  const DType dtype = module.take("weight", kFloats).dtype;
  const Code half = dtype == DType::F16 ? Code::F16 : Code::BF16;
  return take_codes(module, "weight", dtype, dtype == DType::F32 ? Code::F32 : half);
}

void take_block_scales(Module& module, Draft& draft, std::string_view suffix, Block block,
                       Types types) {
  draft.scheme.block_rows = block.rows;
  draft.scheme.group_size = block.columns;
  const int64_t blocks = ceil_div(draft.rows, block.rows);
  const int64_t groups = draft.groups();
  if (module.is_transposed()) {
    draft.scales = {as_scales(module.take(suffix, types, {groups, blocks})), 0, 1, blocks};
  } else {
    draft.scales = {as_scales(module.take(suffix, types, {blocks, groups})), 0, groups, 1};
  }
}

void take_row_scales(Module& module, Draft& draft, std::string_view suffix) {
  const int64_t count = module.peek(suffix).elements();
  draft.scheme.group_size = 0;
  if (count != draft.rows && count > 1 && count == std::ssize(fused_parts(module, draft.rows))) {
    draft.scheme.block_rows = 0;
    draft.scales = {Tensor::owning(DType::F32, {}, std::vector{1.0F})};
    take_global_scale(module, draft, suffix, Applied::Multiplying);
    return;
  }
  draft.scheme.block_rows = count == 1 ? 0 : 1;
  const int64_t blocks = count == 1 ? 1 : draft.rows;
  draft.scales = {as_scales(module.take_vector(suffix, kScaleTypes, blocks)), 0, 1, 0};
}

void take_group_major_scales(Module& module, Draft& draft, std::string_view suffix,
                             int64_t group_size) {
  draft.scheme.group_size = group_size;
  draft.scales = {module.take(suffix, kFloats, {draft.groups(), draft.rows}), 0, 1, draft.rows};
}

void take_group_index(Module& module, Draft& draft, std::string_view suffix, bool act_order) {
  if (!module.has(suffix) && (!act_order || draft.groups() == 1)) return;
  draft.scheme.act_order = act_order && draft.groups() > 1;
  draft.deferred.emplace_back(
      [index = module.take(suffix, DType::I32, {draft.columns})](StoredWeight& weight) {
        weight.column_groups.resize(weight.columns);
        std::memcpy(weight.column_groups.data(), index.data, index.nbytes());
      });
}

void take_global_scale(Module& module, Draft& draft, std::string_view suffix, Applied applied) {
  std::vector<int64_t> parts;
  const Tensor scale = take_part_values(module, draft, suffix, parts);
  draft.deferred.emplace_back([scale, parts, applied](StoredWeight& weight) {
    // A weight of all zeros has a multiplier of 0.
    const std::vector<float> factors =
        applied == Applied::Dividing ? factors_of(scale, applied) : finite_values(scale);
    for (size_t part = 0; part < parts.size(); ++part) {
      weight.row_scales.insert(weight.row_scales.end(), parts.size() == 1 ? 1 : parts[part],
                               factors[part]);
    }
  });
}

void take_static_input(Module& module, Draft& draft, std::string_view suffix,
                       InputFormat::Type type) {
  draft.scheme.input = {.type = type, .scaling = InputFormat::Scaling::Static};
  take_input_scale(module, draft, suffix, Applied::Multiplying);
}

void take_nvfp4_input(Module& module, Draft& draft, std::string_view suffix, int64_t group_size,
                      Applied applied) {
  draft.scheme.input = per_group(InputFormat::Type::E2M1, group_size, false);
  draft.scheme.input.scale_type = InputFormat::ScaleType::E4M3;
  take_input_scale(module, draft, suffix, applied);
}

std::vector<float> finite_values(const Tensor& tensor) {
  std::vector<float> values = tensor.to_floats();
  const auto bad = std::ranges::find_if_not(values, [](float v) { return std::isfinite(v); });
  if (bad != values.end()) {
    fail("{}: element {} is {}, needed a finite value", tensor.name, bad - values.begin(), *bad);
  }
  return values;
}

std::vector<float> positive_values(const Tensor& tensor) {
  std::vector<float> values = finite_values(tensor);
  const auto bad = std::ranges::find_if(values, [](float value) { return value <= 0; });
  if (bad != values.end()) {
    fail("{}: element {} is {}, needed a value above 0", tensor.name, bad - values.begin(), *bad);
  }
  return values;
}

}  // namespace sprat::checkpoint
