#include "sprat/kv_cache.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/text.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace sprat {
namespace {

template <class View>
std::array<int64_t, 4> shape_of(const View& view) {
  return {view.batch, view.heads, view.tokens, view.head_size};
}

template <class View>
std::array<int64_t, 4> strides_of(const View& view) {
  return {view.batch_stride, view.head_stride, view.token_stride, 1};
}

template <class View>
void check_memory(std::string_view role, const View& view) {
  if (view.data == nullptr || reinterpret_cast<uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    fail("FP8 cache: the {} is null, or not aligned to its element size", role);
  }
  if (std::ranges::min(strides_of(view)) < 0) {
    fail("FP8 cache: the {} has strides {}, needed 0 or more", role, to_string(strides_of(view)));
  }
}

/// From the smallest stride up, each axis must step over all that the earlier ones cover.
void check_distinct_elements(const KvView& output) {
  const std::array shape = shape_of(output);
  const std::array strides = strides_of(output);
  std::array<size_t, 4> axes{0, 1, 2, 3};
  std::ranges::sort(axes, {}, [&](size_t axis) { return strides[axis]; });
  int64_t covered = 1;
  for (const size_t axis : axes) {
    if (shape[axis] > 1 && strides[axis] < covered) {
      fail("FP8 cache: the output has shape {} and strides {}, so its elements overlap",
           to_string(shape), to_string(strides));
    }
    covered += (shape[axis] - 1) * strides[axis];
  }
}

void check_scales(const KvScaleView& scales, int64_t heads) {
  if (scales.data == nullptr || (scales.count != 1 && scales.count != heads)) {
    fail("FP8 cache: found {} scales, needed 1, or one for each of {} heads",
         scales.data == nullptr ? 0 : scales.count, heads);
  }
  if (scales.device.is_cuda()) return;  // Reading them would wait for the GPU.
  for (const float scale : std::span(scales.data, scales.count)) {
    if (!std::isfinite(scale) || scale <= 0) {
      fail("FP8 cache: found a scale of {}, needed a finite value above 0", scale);
    }
  }
}

void check_types(DType states, DType cache) {
  if (!is_activation_type(states)) {
    fail("FP8 cache: the states are {}, needed float32, float16 or bfloat16", to_string(states));
  }
  if (cache != DType::E4M3 && cache != DType::U8) {
    fail("FP8 cache: the cache is {}, needed float8_e4m3fn or uint8", to_string(cache));
  }
}

/// Checks what both directions share, and returns whether there is any element.
bool check_transfer(const ConstKvView& input, const KvScaleView& scales, const KvView& output) {
  const std::array shape = shape_of(input);
  if (shape != shape_of(output) || std::ranges::min(shape) < 0) {
    fail(
        "FP8 cache: the input is {} and the output is {}, needed one shape with no negative extent",
        to_string(shape), to_string(shape_of(output)));
  }
  if (output.device != input.device || scales.device != input.device) {
    fail("FP8 cache: the input is on {}, the scales on {} and the output on {}, needed one device",
         to_string(input.device), to_string(scales.device), to_string(output.device));
  }
  if (std::ranges::min(shape) == 0) return false;
  check_scales(scales, input.heads);
  check_memory("input", input);
  check_memory("output", output);
  check_distinct_elements(output);
  return true;
}

}  // namespace

void store_kv(const ConstKvView& states, const KvScaleView& scales, const KvView& cache,
              const RunContext& context) {
  check_types(states.dtype, cache.dtype);
  if (!check_transfer(states, scales, cache)) return;
  (states.device.is_cuda() ? cuda::store_kv : cpu::store_kv)(states, scales, cache, context);
}

void load_kv(const ConstKvView& cache, const KvScaleView& scales, const KvView& states,
             const RunContext& context) {
  check_types(states.dtype, cache.dtype);
  if (!check_transfer(cache, scales, states)) return;
  (states.device.is_cuda() ? cuda::load_kv : cpu::load_kv)(cache, scales, states, context);
}

}  // namespace sprat
