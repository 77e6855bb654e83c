#include "cpu/product.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace sprat::cpu {
namespace {

/// Floats before a scratch row. Padding columns read the last of them.
constexpr int64_t kRowMargin = kCacheLine / sizeof(float);
constexpr int kLargestExpandedChunk = kPanelRows * terms_offset(Operand::F32);

int64_t chunk_count(const Method& method) {
  return ceil_div(method.input.columns, chunk_columns(method.operand));
}

int64_t padded_row_floats(const PackedWeight& weight) {
  return round_up(weight.input_columns, kShortestRun);
}

/// Tokens shared out evenly among the fewest tiles, since a thin tile wastes its loads.
struct Tiling {
  Tiling(const TileKernels& kernels, int tokens)
      : tiles(ceil_div(tokens, kernels.most_tokens)),
        size(tokens / tiles),
        larger(tokens % tiles) {}

  int tiles;
  int size;
  int larger;  ///< The first this many tiles have one token more.
};

/// A tile that reads it will prefetch `share` bytes.
Chunk first_chunk(const Layout& layout, const Method& method, const std::byte* panel, int share) {
  const int width = chunk_columns(method.operand);
  return {.format = layout.header,
          .header = panel,
          .words = panel + layout.header_bytes,
          .span = method.input.span,
          .run_length = layout.run_length,
          .header_stride =
              std::min(layout.run_length, width) * layout.column_bytes + layout.header_bytes,
          .words_gap = layout.header_bytes,
          .prefetch_step = ceil_div(share, width * layout.column_bytes / kSliceBytes)};
}

Chunk expanded_chunk(Chunk chunk, const Method& method, const std::byte* operands, int share) {
  if (method.multiplier->prescaling != Prescaling::None) chunk.format = {};
  chunk.words = operands;
  chunk.words_gap = 0;
  chunk.prefetch_step = ceil_div(share, terms_offset(method.operand) / kWordBytes);
  return chunk;
}

void prefetch_bytes(uintptr_t first, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) prefetch_line(first + offset);
}

/// The hardware cannot foresee the outputs' rows, and stores would wait for them one by one.
void prefetch_outputs(const OutputTile& out, int64_t first, int64_t tokens) {
  for (int64_t token = first; token < first + tokens; ++token) {
    const int64_t row = out.routes == nullptr ? token : out.routes[token].token;
    prefetch_bytes(reinterpret_cast<uintptr_t>(out.data) + row * out.row_bytes,
                   kPanelRows * size_of(out.dtype));
  }
}

/// Each tile prefetches the next `share` bytes from `ahead`, and its part of `out` if there is one.
void multiply_tiles(const TileKernels& kernels, const Tiling& tiling, const Chunk& chunk,
                    const std::byte* records, int64_t stride, float* sums, uintptr_t ahead,
                    int share, const OutputTile* out = nullptr) {
  for (int64_t tile = 0, first = 0; tile < tiling.tiles; ++tile, ahead += share) {
    const int64_t tokens = tiling.size + (tile < tiling.larger ? 1 : 0);
    if (out != nullptr) prefetch_outputs(*out, first, tokens);
    kernels.for_tokens[tokens](chunk, records + first * stride, sums + first * kPanelRows, ahead);
    first += tokens;
  }
}

/// Adds the second records of those tokens that have one.
void multiply_residuals(const TileKernels& kernels, const Chunk& chunk, const uint8_t* flags,
                        int tokens, const std::byte* records, int64_t stride, float* sums) {
  const uint8_t* end = flags + tokens;
  for (const uint8_t* next = flags; (next = std::find(next, end, 1)) != end;) {
    const int64_t first = next - flags;
    next = std::find(next, end, 0);
    const Tiling tiling(kernels, static_cast<int>(next - flags - first));
    multiply_tiles(kernels, tiling, chunk, records + first * stride, stride,
                   sums + first * kPanelRows, reinterpret_cast<uintptr_t>(chunk.words), 0);
  }
}

/// Where tiles should prefetch `bytes` that would start at `ahead`, in a stream that goes on at
/// `sequel` once it reaches `end`. It prefetches what they then leave out.
uintptr_t follow_stream(uintptr_t ahead, int bytes, const std::byte* end, const std::byte* sequel) {
  const auto last = reinterpret_cast<uintptr_t>(end);
  if (sequel == nullptr || ahead + bytes <= last) return ahead;
  for (; ahead < last; ahead += kCacheLine) prefetch_line(ahead);
  return reinterpret_cast<uintptr_t>(sequel) + (ahead - last);
}

void add_by_tiles(const PackedWeight& weight, const Method& method, int64_t panel,
                  const Records& records, int64_t first_token, const OutputTile& out,
                  const std::byte* sequel, float* sums) {
  alignas(kCacheLine) std::array<std::byte, kLargestExpandedChunk> operands;
  const Layout& layout = weight.layout;
  const Multiplier& multiplier = *method.multiplier;
  const bool expands = multiplier.expand != nullptr && out.tokens >= multiplier.expand_from;
  const TileKernels& kernels = expands ? multiplier.expanded : multiplier.stored;
  const Tiling tiling(kernels, out.tokens);
  const int width = chunk_columns(method.operand);
  const int stride = record_bytes(method.operand);
  const int chunk_bytes =
      width * layout.column_bytes + width / layout.run_length * layout.header_bytes;
  // The first tile reads a whole chunk, so several tiles share out the fetching of the next one.
  const int distance = tiling.tiles == 1 ? kPrefetchDistance : chunk_bytes + kPrefetchDistance / 2;
  const int share = chunk_bytes / tiling.tiles;

  const std::byte* start = weight.panel(panel);
  Chunk stored = first_chunk(layout, method, start, share);
  Chunk expanded = expanded_chunk(stored, method, operands.data(), share);
  const Chunk& chunk = expands ? expanded : stored;
  int64_t at = first_token;
  for (int64_t column = 0; column < layout.columns; column += width, at += records.tokens) {
    stored.columns = static_cast<int>(std::min<int64_t>(width, layout.columns - column));
    if (expands) {
      ReadAhead none;
      multiplier.expand(stored, 0, operands.data(), none);
      expanded.columns = stored.columns;
      expanded.header = stored.header;
    }
    const uintptr_t ahead = follow_stream(reinterpret_cast<uintptr_t>(stored.words) + distance,
                                          chunk_bytes, weight.panel(panel + 1), sequel);
    multiply_tiles(kernels, tiling, chunk, records.values + at * stride, stride, sums, ahead, share,
                   column == 0 ? &out : nullptr);
    if (records.has_residual != nullptr) {
      multiply_residuals(kernels, chunk, records.has_residual + at, out.tokens,
                         records.residuals + at * stride, stride, sums);
    }
    stored.words += chunk_bytes;
    if (layout.run_length != kEndlessRun) stored.header += chunk_bytes;
  }

  // No tile reads the row scales and bias, so their share of the stream is still to prefetch.
  const auto trailer = reinterpret_cast<uintptr_t>(start + layout.runs_bytes);
  prefetch_bytes(follow_stream(trailer + distance, 0, weight.panel(panel + 1), sequel),
                 layout.panel_bytes - layout.runs_bytes + layout.header_bytes);
}

void add_by_matrices(const PackedWeight& weight, const Method& method, int64_t panel,
                     const Records& records, int64_t first_token, const OutputTile& out,
                     const std::byte* sequel, float* sums) {
  const Layout& layout = weight.layout;
  const Multiplier& multiplier = *method.multiplier;
  const int stride = record_bytes(method.operand);
  PanelProduct product{.weights = first_chunk(layout, method, weight.panel(panel), 0),
                       .column_bytes = layout.column_bytes,
                       .header_bytes = layout.header_bytes,
                       .expand = multiplier.expand,
                       .expand_scales = multiplier.prescaling != Prescaling::None,
                       .records = records.values + first_token * stride,
                       .chunk_stride = records.tokens * stride,
                       .has_terms = method.input.encoding != Encoding::Float,
                       .tokens = out.tokens,
                       .ahead = {reinterpret_cast<uintptr_t>(weight.panel(panel))}};
  product.weights.columns = static_cast<int>(layout.columns);
  if (sequel != nullptr) {
    product.ahead.end = reinterpret_cast<uintptr_t>(weight.panel(panel + 1));
    product.ahead.sequel = reinterpret_cast<uintptr_t>(sequel);
  }
  prefetch_outputs(out, 0, out.tokens);
  multiplier.matrix(product, sums);
}

}  // namespace

int64_t scratch_bytes(const PackedWeight& weight) {
  // Scales are kept only for groups of at least the shortest run.
  const int64_t floats = padded_row_floats(weight);
  return round_up((kRowMargin + floats + floats / kShortestRun) * int64_t{sizeof(float)},
                  kCacheLine);
}

int64_t records_bytes(const Method& method, int64_t tokens) {
  const int64_t count = chunk_count(method) * tokens;
  const int64_t values = count * record_bytes(method.operand);
  return method.input.encoding == Encoding::Wide ? 2 * values + round_up(count, kCacheLine)
                                                 : values;
}

Records place_records(const Method& method, int64_t tokens, std::byte* memory) {
  if (method.input.encoding != Encoding::Wide) return {.values = memory, .tokens = tokens};
  const int64_t values = chunk_count(method) * tokens * record_bytes(method.operand);
  return {memory, memory + values, reinterpret_cast<uint8_t*>(memory + 2 * values), tokens};
}

void prepare_token(const PackedWeight& weight, const Method& method, const InputRow& input,
                   std::byte* scratch, const Records& records, int64_t token) {
  const int64_t columns = weight.input_columns;
  float* row = reinterpret_cast<float*>(scratch) + kRowMargin;
  float* row_end = row + padded_row_floats(weight);
  float* group_scales = method.input.encoding == Encoding::Codes ? row_end : nullptr;
  const float* factors = weight.input_scales.empty() ? nullptr : weight.input_scales.data();
  prefetch_token(method, records, token);
  row[-1] = 0;
  std::fill(row + columns, row_end, 0.0F);
  method.kernels->load_row(input.data, input.dtype, input.factor, factors, columns, row);
  if (method.activations == Activations::Declared) {
    method.kernels->round_row(weight.input_format, columns, row, group_scales);
  }
  method.multiplier->encode(method.input, row, group_scales, records, token);
}

void prefetch_token(const Method& method, const Records& records, int64_t token) {
  const int64_t bytes = record_bytes(method.operand);
  const int64_t end = chunk_count(method) * records.tokens;
  for (int64_t at = token; at < end; at += records.tokens) {
    prefetch_bytes(reinterpret_cast<uintptr_t>(records.values + at * bytes), bytes);
  }
  __builtin_prefetch(records.has_residual);
}

void copy_token(const Method& method, const Records& source, const Records& records,
                int64_t token) {
  const int64_t bytes = record_bytes(method.operand);
  const int64_t chunks = chunk_count(method);
  for (int64_t chunk = 0, at = token; chunk < chunks; ++chunk, at += records.tokens) {
    std::memcpy(records.values + at * bytes, source.values + chunk * bytes, bytes);
    if (source.has_residual == nullptr) continue;
    records.has_residual[at] = source.has_residual[chunk];
    if (source.has_residual[chunk] != 0) {
      std::memcpy(records.residuals + at * bytes, source.residuals + chunk * bytes, bytes);
    }
  }
}

void multiply_panel(const PackedWeight& weight, const Method& method, int64_t panel,
                    const Records& records, int64_t first_token, const OutputTile& out,
                    const std::byte* sequel) {
  alignas(kCacheLine) std::array<float, size_t{kMostBlockTokens} * kPanelRows> sums;
  std::fill_n(sums.begin(), out.tokens * kPanelRows, 0.0F);
  const auto add = method.multiplier->matrix == nullptr ? add_by_tiles : add_by_matrices;
  add(weight, method, panel, records, first_token, out, sequel, sums.data());
  const Layout& layout = weight.layout;
  const auto* row_scales = reinterpret_cast<const float*>(weight.panel(panel) + layout.runs_bytes);
  method.kernels->store(sums.data(), method.multiplier->factor, row_scales,
                        layout.has_bias ? row_scales + kPanelRows : nullptr, out);
}

}  // namespace sprat::cpu
