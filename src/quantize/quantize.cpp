#include "sprat/quantize.h"

#include <algorithm>
#include <cmath>

#include "core/bit_stream.h"
#include "core/convert.h"
#include "core/row_major_codes.h"
#include "core/stored_weight.h"
#include "core/text.h"
#include "quantize/rounding.h"

namespace sprat {
namespace {

/// Unless the scheme's blocks are taller.
constexpr int64_t kRowsPerTask = 16;

/// Compares bits, which vectorizes and puts infinity and NaN above every finite value.
float larger_magnitude(float magnitude, std::span<const float> values) {
  auto largest = bits_as<int32_t>(magnitude);
  for (const float value : values) {
    largest = std::max(largest, bits_as<int32_t>(value) & 0x7FFFFFFF);
  }
  return bits_as<float>(largest);
}

/// Quantizes a matrix of `kType` in two passes: the magnitude of every group, then the codes.
template <DType kType>
class Quantizer {
 public:
  /// `result` has its name, extents and scheme.
  Quantizer(const Tensor& matrix, StoredWeight result)
      : matrix_(matrix),
        result_(std::move(result)),
        groups_(group_count(result_)),
        group_size_(groups_ == 1 ? result_.columns : result_.scheme.group_size),
        scales_(ceil_div(result_.rows, result_.scheme.block_rows) * groups_) {}

  Weight run(Executor& executor) && {
    for_each_row(executor, [&](int64_t row, std::span<const float> values,
                               std::span<uint8_t> /*scratch*/) { measure(row, values); });
    choose_scales(executor);

    const int bits = bits_of(result_.scheme.code);
    const int64_t row_bytes = ceil_div(result_.columns * bits, 8);
    std::vector<uint8_t> packed(result_.rows * row_bytes);
    for_each_row(executor,
                 [&](int64_t row, std::span<const float> values, std::span<uint8_t> codes) {
                   encode(row, values, codes.data());
                   pack_codes(codes, bits, &packed[row * row_bytes]);
                 });

    result_.nbytes += std::ssize(packed);
    result_.codes =
        row_major_codes(Tensor::owning(DType::U8, {result_.rows, row_bytes}, std::move(packed)),
                        {.bits = bits, .row_bytes = row_bytes});
    store_scales();
    return Weight(std::move(result_));
  }

 private:
  bool is_nvfp4() const { return result_.scheme.scale_type == DType::E4M3; }
  bool is_mxfp4() const { return result_.scheme.scale_type == DType::E8M0; }

  float* scales_of(int64_t row) { return &scales_[row / result_.scheme.block_rows * groups_]; }

  std::span<const float> group_of(std::span<const float> values, int64_t group) const {
    const int64_t first = group * group_size_;
    return values.subspan(first, std::min(group_size_, result_.columns - first));
  }

  /// Calls `visit(row, its values, a byte of scratch for each)`. One task takes a whole block.
  template <class Visitor>
  void for_each_row(Executor& executor, Visitor visit) const {
    const int64_t band = std::max(kRowsPerTask, result_.scheme.block_rows);
    const int64_t columns = result_.columns;
    executor.run(ceil_div(result_.rows, band), [&](int64_t task) {
      std::vector<float> values(columns);
      std::vector<uint8_t> scratch(columns);
      for (int64_t row = task * band; row < std::min((task + 1) * band, result_.rows); ++row) {
        to_floats(matrix_.data + row * columns * size_of(kType), kType, columns, values.data());
        visit(row, values, scratch);
      }
    });
  }

  /// Raises the row's entries of `scales_` to its groups' magnitudes.
  void measure(int64_t row, std::span<const float> values) {
    float* magnitudes = scales_of(row);
    for (int64_t group = 0; group < groups_; ++group) {
      magnitudes[group] = larger_magnitude(magnitudes[group], group_of(values, group));
      if (std::isfinite(magnitudes[group])) continue;
      const auto bad = std::ranges::find_if_not(values, [](float v) { return std::isfinite(v); });
      fail("{}: the value at row {}, column {} is {}; only finite values can be quantized",
           result_.name, row, bad - values.begin(), *bad);
    }
  }

  /// Turns the magnitudes in `scales_` into scales.
  void choose_scales(Executor& executor) {
    const auto apply = [&](auto formula) {
      executor.run(std::ssize(scales_) / groups_, [&](int64_t block) {
        const std::span<float> line(&scales_[block * groups_], groups_);
        std::ranges::transform(line, line.begin(), formula);
      });
    };
    if (is_nvfp4()) {
      multiplier_ = rounding::nvfp4_multiplier<kType>(larger_magnitude(0, scales_));
      apply([multiplier = multiplier_](float magnitude) {
        return rounding::nvfp4_scale<kType>(magnitude, multiplier);
      });
    } else if (is_mxfp4()) {
      apply([](float magnitude) { return rounding::mxfp4_scale<kType>(magnitude); });
    } else {
      apply([code = result_.scheme.code](float magnitude) {
        return rounding::plain_scale<kType>(magnitude, code);
      });
    }
  }

  void encode(int64_t row, std::span<const float> values, uint8_t* __restrict codes) {
    const auto apply = [&, scales = scales_of(row)](auto nearest_code) {
      for (int64_t group = 0; group < groups_; ++group) {
        const float scale = scales[group] / multiplier_;
        // Adding 0 turns -0 into 0, as adding a zero point does.
        for (const float value : group_of(values, group)) {
          *codes++ = nearest_code(value / scale + 0.0F);
        }
      }
    };
    const Code code = result_.scheme.code;
    if (code == Code::E2M1) {
      // NVFP4's steps are fp32, as its multiplier is, and MXFP4's are exact.
      apply([](float steps) { return float_to_e2m1(steps); });
    } else if (code == Code::E4M3) {
      apply([](float steps) { return float_to_e4m3(rounding::in_type<kType>(steps)); });
    } else {
      apply([zero = static_cast<float>(midpoint(code))](float steps) {
        return rounding::nearest_integer_code(rounding::in_type<kType>(steps), zero);
      });
    }
  }

  void store_scales() {
    const DType dtype = result_.scheme.code == Code::E2M1 ? result_.scheme.scale_type : kType;
    const int64_t count = std::ssize(scales_);
    std::vector<std::byte> bytes(count * size_of(dtype));
    from_floats(scales_.data(), count, dtype, bytes.data());
    if (is_nvfp4()) result_.row_scales = {1 / multiplier_};
    result_.nbytes += std::ssize(bytes) + std::ssize(result_.row_scales) * size_of(DType::F32);
    result_.scales = {.tensor = Tensor::owning(dtype, {count / groups_, groups_}, std::move(bytes)),
                      .block_stride = groups_,
                      .group_stride = 1};
  }

  const Tensor& matrix_;
  StoredWeight result_;
  int64_t groups_;
  int64_t group_size_;
  std::vector<float> scales_;  ///< [blocks, groups].
  float multiplier_ = 1;       ///< Of every scale.
};

}  // namespace

Weight quantize(const Tensor& matrix, std::string_view scheme, Executor& executor) {
  StoredWeight result;
  result.scheme = parse_scheme(scheme);
  const Weight checked = Weight::plain(matrix);
  result.name = checked.name();
  result.rows = checked.rows();
  result.columns = checked.columns();
  switch (matrix.dtype) {
    case DType::BF16: return Quantizer<DType::BF16>(matrix, std::move(result)).run(executor);
    case DType::F16: return Quantizer<DType::F16>(matrix, std::move(result)).run(executor);
    default: return Quantizer<DType::F32>(matrix, std::move(result)).run(executor);
  }
}

}  // namespace sprat
