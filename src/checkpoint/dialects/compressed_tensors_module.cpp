// The tensors of a compressed-tensors module, for N rows, K columns and b bits:
//
//     weight_packed  I32 [N, K b / 32]   a bit stream of unsigned codes, with weight_shape
//     weight_packed  U8  [N, K / 2]      E2M1; NVFP4 adds weight_global_scale, which divides
//     weight         I8 or E4M3 [N, K]
//
// Each has weight_scale, and integers may have weight_zero_point and weight_g_idx.

#include <algorithm>

#include "checkpoint/code_sources.h"
#include "checkpoint/dialects/compressed_tensors.h"
#include "core/row_major_codes.h"
#include "core/text.h"

namespace sprat::checkpoint::compressed_tensors {
namespace {

using Type = InputFormat::Type;

constexpr DType kSignedBytes[] = {DType::I8};

/// Finds field i of a packed axis. Up to version 0.17 no field straddled two words, which only
/// makes a difference at 3 bits, and shows in the number of words.
struct Fields {
  static Fields in(const Tensor& tensor, int axis, int64_t count, int bits) {
    const int64_t words = ceil_div(count * bits, 32);
    if (tensor.shape[axis] == words) return {bits, true};
    if (tensor.shape[axis] == ceil_div(count, 32 / bits)) return {bits, false};
    reject(tensor, text("{} words on axis {} for {} values of {} bits", words, axis, count, bits));
  }

  template <class Words>
  uint32_t get(int64_t index, const Words& word) const {
    if (is_stream) return stream_field(index, bits, word);
    return (word(index / 10) >> (index % 10 * 3)) & 7;
  }

  int bits;
  bool is_stream;
};

/// For a header without its data: the most columns that the words and the scales allow.
int64_t likely_columns(const Module& module, const Tensor& packed, const Arguments& weights) {
  if (module.has("weight_g_idx")) return module.peek("weight_g_idx").elements();
  const int64_t room = packed.shape[1] * 32 / weights.bits;
  const std::vector<int64_t>& scales = module.peek("weight_scale").shape;
  if (weights.block.columns == 0 || scales.size() != 2 || scales[1] > kMaxExtent) return room;
  return std::min(room, scales[1] * weights.block.columns);
}

Draft take_packed_integers(Module& module, const Arguments& weights) {
  const Code code = integer_code(weights.bits);
  const Tensor packed = module.take("weight_packed", DType::I32, {kAny, kAny});
  constexpr DType kIntegers[] = {DType::I64, DType::I32};
  const Tensor shape = module.take("weight_shape", kIntegers, {2});
  const auto extent = [&](int64_t axis) -> int64_t {
    if (shape.data == nullptr)
      return axis == 0 ? packed.shape[0] : likely_columns(module, packed, weights);
    return shape.dtype == DType::I64 ? load_unaligned<int64_t>(shape.data + 8 * axis)
                                     : load_unaligned<int32_t>(shape.data + 4 * axis);
  };
  Draft draft(code, extent(0), extent(1));
  if (draft.rows != packed.shape[0] || draft.columns < 1 || draft.columns > kMaxExtent) {
    fail("{}: [{}, {}] does not fit a packed weight of {}", shape.name, draft.rows, draft.columns,
         to_string(packed.shape));
  }
  const int64_t words = packed.shape[1];
  const Fields fields = Fields::in(packed, 1, draft.columns, bits_of(code));
  if (fields.is_stream) {
    draft.codes = row_major_codes(packed, {.bits = fields.bits, .row_bytes = 4 * words});
  } else {
    draft.codes = formula_codes(packed, [=](const std::byte* data, int64_t row, int64_t column) {
      return fields.get(column, [&](int64_t i) { return word_at(data, row * words + i); });
    });
  }
  return draft;
}

/// A signed byte as an unsigned code of a narrower width.
int narrowed(std::byte value, Code code) { return static_cast<int8_t>(value) + midpoint(code); }

/// One value in each byte, even of fewer bits.
Draft take_unpacked_integers(Module& module, Code code) {
  Draft draft = take_codes(module, "weight", DType::I8, Code::Int8);
  if (code == Code::Int8) return draft;
  draft.scheme.code = code;
  const Tensor& bytes = module.peek("weight");
  draft.codes = formula_codes(
      bytes, [code, columns = draft.columns](const std::byte* data, int64_t row, int64_t column) {
        return narrowed(data[row * columns + column], code);
      });
  // A value too wide for its code would spill into its neighbour when packed.
  draft.deferred.emplace_back([bytes, code](StoredWeight& /*weight*/) {
    uint8_t seen = 0;
    for (const std::byte value : std::span(bytes.data, bytes.nbytes()))
      seen |= narrowed(value, code);
    if (seen >> bits_of(code) != 0) reject(bytes, text("values that fit {} bits", bits_of(code)));
  });
  return draft;
}

Draft take_weight(Module& module, const Arguments& weights) {
  if (weights.is_float) {
    return weights.bits == 4 ? take_codes(module, "weight_packed", DType::U8, Code::E2M1)
                             : take_codes(module, "weight", DType::E4M3, Code::E4M3);
  }
  return module.has("weight_packed") ? take_packed_integers(module, weights)
                                     : take_unpacked_integers(module, integer_code(weights.bits));
}

void take_zero_points(Module& module, Draft& draft) {
  constexpr std::string_view kSuffix = "weight_zero_point";
  const Code code = draft.scheme.code;
  const int64_t groups = draft.groups();
  const int64_t block_rows = draft.scheme.block_rows == 0 ? draft.rows : draft.scheme.block_rows;
  const int64_t blocks = ceil_div(draft.rows, block_rows);
  if (module.has(kSuffix, DType::I32)) {
    const Tensor packed = module.take(kSuffix, DType::I32, {kAny, groups});
    const Fields fields = Fields::in(packed, 0, blocks, bits_of(code));
    draft.zeros = formula_codes(packed, [=](const std::byte* data, int64_t row, int64_t group) {
      return fields.get(row / block_rows,
                        [&](int64_t i) { return word_at(data, i * groups + group); });
    });
    return;
  }
  const Tensor bytes = groups == 1 ? module.take_vector(kSuffix, kSignedBytes, blocks)
                                   : module.take(kSuffix, kSignedBytes, {blocks, groups});
  draft.zeros = formula_codes(bytes, [=](const std::byte* data, int64_t row, int64_t group) {
    return narrowed(data[row / block_rows * groups + group], code);
  });
}

/// Early versions store zero points for symmetric values too.
void take_idle_zero_point(Module& module, Draft& draft, std::string_view suffix) {
  if (!module.has(suffix)) return;
  const DType dtype = module.peek(suffix).dtype;
  draft.deferred.emplace_back([zeros = module.take(suffix, Types(&dtype, 1))](
                                  StoredWeight& /*weight*/) {
    if (std::ranges::count(std::span(zeros.data, zeros.nbytes()), std::byte{0}) != zeros.nbytes()) {
      fail("{}: found a zero point other than 0, but the config says symmetric", zeros.name);
    }
  });
}

void take_inputs(Module& module, Draft& draft, const Arguments& inputs) {
  const Type float_type = inputs.bits == 4 ? Type::E2M1 : Type::E4M3;
  const Type type = inputs.is_float ? float_type : Type::Int8;
  const int64_t group_size = inputs.block.columns;
  if (inputs.strategy == "tensor_group" && type == Type::E2M1) {
    take_nvfp4_input(module, draft, "input_global_scale", group_size, Applied::Dividing);
  } else if (!inputs.dynamic) {
    take_static_input(module, draft, "input_scale", type);
  } else if (group_size != 0) {
    draft.scheme.input = per_group(type, group_size, draft.scales.tensor.dtype == DType::E8M0);
  } else {
    draft.scheme.input = per_token(type);  // Also for "tensor": rows must not affect each other.
  }
  draft.scheme.input.asymmetric = !inputs.symmetric;
  if (inputs.symmetric) return take_idle_zero_point(module, draft, "input_zero_point");
  if (inputs.dynamic) return;
  draft.deferred.emplace_back(
      [zero = module.take_vector("input_zero_point", kSignedBytes, 1)](StoredWeight& weight) {
        weight.scheme.input.zero_point = narrowed(*zero.data, Code::Int8) - midpoint(Code::Int8);
      });
}

}  // namespace

Draft read_module(Module& module, const Group& group) {
  const Arguments& weights = group.weights;
  Draft draft = take_weight(module, weights);
  if (module.has("weight_global_scale") || module.has("weight_scale", DType::E4M3)) {
    take_block_scales(module, draft, "weight_scale", weights.block, kE4m3Scales);
    take_global_scale(module, draft, "weight_global_scale", Applied::Dividing);
  } else if (weights.block.columns == 0) {
    take_row_scales(module, draft, "weight_scale");
  } else {
    take_block_scales(module, draft, "weight_scale", weights.block);
  }
  if (!weights.symmetric || module.has("weight_zero_point", DType::I32)) {
    take_zero_points(module, draft);
    draft.scheme.zero_points = !weights.symmetric;
  } else {
    take_idle_zero_point(module, draft, "weight_zero_point");
  }
  take_group_index(module, draft, "weight_g_idx", group.act_order);
  draft.deferred.emplace_back([](StoredWeight& weight) {
    // The producer's placeholder for natural order.
    if (std::ranges::count(weight.column_groups, -1) > 0) weight.column_groups.clear();
  });
  if (group.inputs) take_inputs(module, draft, *group.inputs);
  return draft;
}

}  // namespace sprat::checkpoint::compressed_tensors
