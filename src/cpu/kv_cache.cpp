#include <algorithm>
#include <array>

#include "core/convert.h"
#include "core/small_floats.h"
#include "cpu/backend.h"

namespace sprat::cpu {
namespace {

/// Enough work to be worth waking a thread for.
constexpr int64_t kElementsPerTask = 1 << 15;
constexpr int64_t kCodes = 256;

template <class Byte, class View>
Byte* row_of(const View& view, int64_t batch, int64_t head, int64_t token) {
  const int64_t first =
      batch * view.batch_stride + head * view.head_stride + token * view.token_stride;
  return static_cast<Byte*>(view.data) + first * size_of(view.dtype);
}

/// Each task copies `converter`, and calls it with (input row, scale, output row) for each of its
/// rows of `head_size` elements.
template <class Converter>
void convert_rows(const ConstKvView& input, const KvScaleView& scales, const KvView& output,
                  Executor& executor, const Converter& converter) {
  const int64_t rows = input.batch * input.heads * input.tokens;
  const int64_t rows_per_task = ceil_div(kElementsPerTask, input.head_size);
  executor.run(ceil_div(rows, rows_per_task), [&](int64_t task) {
    Converter convert = converter;
    const int64_t end = std::min((task + 1) * rows_per_task, rows);
    for (int64_t row = task * rows_per_task; row < end;) {
      const int64_t batch = row / input.tokens / input.heads;
      const int64_t head = row / input.tokens % input.heads;
      const float scale = scales.data[scales.count == 1 ? 0 : head];
      for (int64_t token = row % input.tokens; token < input.tokens && row < end; ++token, ++row) {
        convert(row_of<const uint8_t>(input, batch, head, token), scale,
                row_of<uint8_t>(output, batch, head, token));
      }
    }
  });
}

struct RowEncoder {
  DType dtype;
  int64_t size;

  void operator()(const uint8_t* states, float scale, uint8_t* __restrict codes) const {
    constexpr int64_t kChunk = 256;
    std::array<float, kChunk> values;
    for (int64_t first = 0; first < size; first += kChunk) {
      const int64_t count = std::min(kChunk, size - first);
      to_floats(states + first * size_of(dtype), dtype, count, values.data());
      for (int64_t i = 0; i < count; ++i) codes[first + i] = float_to_e4m3(values[i] / scale);
    }
  }
};

/// Looks codes up in a table of their scaled values, whose bits are `Stored`.
template <class Stored>
class RowDecoder {
 public:
  explicit RowDecoder(const KvView& states) : dtype_(states.dtype), size_(states.head_size) {}

  void operator()(const uint8_t* __restrict codes, float scale, void* states) {
    if (scale != scale_) fill_table(scale);
    auto* __restrict out = static_cast<Stored*>(states);
#pragma GCC unroll 8
    for (const uint8_t code : std::span(codes, size_)) *out++ = table_[code];
  }

 private:
  void fill_table(float scale) {
    std::array<float, kCodes> values;
    for (int code = 0; code < kCodes; ++code) {
      values[code] = e4m3_to_float(static_cast<uint8_t>(code)) * scale;
    }
    from_floats(values.data(), kCodes, dtype_, table_.data());
    scale_ = scale;
  }

  DType dtype_;
  int64_t size_;
  float scale_ = 0;  ///< The table's.
  std::array<Stored, kCodes> table_{};
};

}  // namespace

void store_kv(const ConstKvView& states, const KvScaleView& scales, const KvView& cache,
              const RunContext& context) {
  convert_rows(states, scales, cache, *context.executor,
               RowEncoder{states.dtype, states.head_size});
}

void load_kv(const ConstKvView& cache, const KvScaleView& scales, const KvView& states,
             const RunContext& context) {
  if (states.dtype == DType::F32) {
    convert_rows(cache, scales, states, *context.executor, RowDecoder<float>(states));
  } else {
    convert_rows(cache, scales, states, *context.executor, RowDecoder<uint16_t>(states));
  }
}

}  // namespace sprat::cpu
