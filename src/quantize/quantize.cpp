#include "sprat/quantize.h"

#include <algorithm>
#include <cmath>

#include "core/bit_stream.h"
#include "core/convert.h"
#include "core/row_major_codes.h"
#include "core/text.h"
#include "quantize/rounding.h"
#include "quantize/rows.h"

namespace sprat {
namespace {

/// Unless the scheme's blocks are taller.
constexpr int64_t kRowsPerTask = 16;

#ifdef __x86_64__
template <class Work>
[[gnu::target("avx2"), gnu::flatten]] void with_avx2(const Work& work) {
  work();
}
#endif

/// The baseline of x86-64 has half the width and no integer minimum or narrowing, which rounding is
/// made of. The bits are the same.
template <class Work>
void with_wide_vectors(const Work& work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return with_avx2(work);
#endif
  work();
}

/// Quantizes a matrix of `kType` in two passes: the magnitude of every group, then the codes.
template <DType kType>
class Quantizer {
 public:
  Quantizer(const Tensor& matrix, const Scheme& scheme, BandOrigin origin)
      : matrix_(matrix),
        scheme_(scheme),
        origin_(origin),
        rows_(matrix.shape[0]),
        columns_(matrix.shape[1]),
        group_size_(scheme.group_size == 0 ? columns_ : std::min(scheme.group_size, columns_)),
        groups_(ceil_div(columns_, group_size_)),
        scales_(ceil_div(rows_, scheme.block_rows) * groups_) {}

  QuantizedRows run(Executor& executor) && {
    for_each_row(executor, [&](int64_t row, std::span<const float> values,
                               std::span<uint8_t> /*scratch*/) { measure(row, values); });
    choose_scales(executor);

    const int bits = bits_of(scheme_.code);
    const int64_t row_bytes = ceil_div(columns_ * bits, 8);
    std::vector<uint8_t> packed(rows_ * row_bytes);
    for_each_row(executor,
                 [&](int64_t row, std::span<const float> values, std::span<uint8_t> codes) {
                   encode(row, values, codes.data());
                   pack_codes(codes, bits, &packed[row * row_bytes]);
                 });

    return {Tensor::owning(DType::U8, {rows_, row_bytes}, std::move(packed)), stored_scales(),
            multiplier_};
  }

 private:
  bool is_nvfp4() const { return scheme_.scale_type == DType::E4M3; }
  bool is_mxfp4() const { return scheme_.scale_type == DType::E8M0; }

  float* scales_of(int64_t row) { return &scales_[row / scheme_.block_rows * groups_]; }

  std::span<const float> group_of(std::span<const float> values, int64_t group) const {
    const int64_t first = group * group_size_;
    return values.subspan(first, std::min(group_size_, columns_ - first));
  }

  /// Calls `visit(row, its values, a byte of scratch for each)`. One task takes a whole block.
  template <class Visitor>
  void for_each_row(Executor& executor, Visitor visit) const {
    const int64_t band = std::max(kRowsPerTask, scheme_.block_rows);
    const int64_t columns = columns_;
    executor.run(ceil_div(rows_, band), [&](int64_t task) {
      std::vector<float> values(columns);
      std::vector<uint8_t> scratch(columns);
      for (int64_t row = task * band; row < std::min((task + 1) * band, rows_); ++row) {
        to_floats(matrix_.data + row * columns * size_of(kType), kType, columns, values.data());
        with_wide_vectors([&] { visit(row, values, scratch); });
      }
    });
  }

  /// Raises the row's entries of `scales_` to its groups' magnitudes.
  void measure(int64_t row, std::span<const float> values) {
    float* magnitudes = scales_of(row);
    for (int64_t group = 0; group < groups_; ++group) {
      magnitudes[group] = larger_magnitude(magnitudes[group], group_of(values, group));
      if (!std::isfinite(magnitudes[group])) refuse(row, values);
    }
  }

  [[noreturn, gnu::noinline]] void refuse(int64_t row, std::span<const float> values) const {
    const auto bad = std::ranges::find_if_not(values, [](float v) { return std::isfinite(v); });
    fail("{}: the value at row {}, column {} is {}; only finite values can be quantized",
         matrix_.name.empty() ? "weight" : matrix_.name, origin_.first_row + row,
         bad - values.begin(), *bad);
  }

  /// Turns the magnitudes in `scales_` into scales.
  void choose_scales(Executor& executor) {
    const auto apply = [&](auto formula) {
      executor.run(std::ssize(scales_) / groups_, [&](int64_t block) {
        const std::span<float> line(&scales_[block * groups_], groups_);
        with_wide_vectors([&] { std::ranges::transform(line, line.begin(), formula); });
      });
    };
    if (is_nvfp4()) {
      multiplier_ = rounding::nvfp4_multiplier<kType>(
          larger_magnitude(origin_.largest_magnitude.value_or(0), scales_));
      apply([multiplier = multiplier_](float magnitude) {
        return rounding::nvfp4_scale<kType>(magnitude, multiplier);
      });
    } else if (is_mxfp4()) {
      apply([](float magnitude) { return rounding::mxfp4_scale<kType>(magnitude); });
    } else {
      apply([code = scheme_.code](float magnitude) {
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
    const Code code = scheme_.code;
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

  Tensor stored_scales() const {
    const DType dtype = scale_type_for(scheme_, kType);
    const int64_t count = std::ssize(scales_);
    std::vector<std::byte> bytes(count * size_of(dtype));
    from_floats(scales_.data(), count, dtype, bytes.data());
    return Tensor::owning(dtype, {count / groups_, groups_}, std::move(bytes));
  }

  const Tensor& matrix_;
  const Scheme& scheme_;
  BandOrigin origin_;
  int64_t rows_;
  int64_t columns_;
  int64_t group_size_;
  int64_t groups_;
  std::vector<float> scales_;  ///< [blocks, groups].
  float multiplier_ = 1;       ///< Of every scale.
};

}  // namespace

float larger_magnitude(float magnitude, std::span<const float> values) {
  auto largest = bits_as<int32_t>(magnitude);
  for (const float value : values) {
    largest = std::max(largest, bits_as<int32_t>(value) & 0x7FFFFFFF);
  }
  return bits_as<float>(largest);
}

QuantizedRows quantize_rows(const Tensor& band, const Scheme& scheme, BandOrigin origin,
                            Executor& executor) {
  switch (band.dtype) {
    case DType::BF16: return Quantizer<DType::BF16>(band, scheme, origin).run(executor);
    case DType::F16: return Quantizer<DType::F16>(band, scheme, origin).run(executor);
    default: return Quantizer<DType::F32>(band, scheme, origin).run(executor);
  }
}

Tensor plain_rows(const Weight& weight, Range rows) {
  const Code code = weight.scheme().code;
  if (!is_plain(code)) fail("{} is already quantized, and is never rounded twice", weight.name());
  const int64_t row_bytes = weight.columns() * unpacked_bytes(code);
  std::vector<uint8_t> bytes(rows.size() * row_bytes);
  weight.read_codes(rows, {0, weight.columns()}, bytes.data(), row_bytes);
  Tensor matrix =
      Tensor::owning(type_of_plain(code), {rows.size(), weight.columns()}, std::move(bytes));
  matrix.name = weight.name();
  return matrix;
}

Weight quantize(const Tensor& matrix, std::string_view scheme, Executor& executor) {
  StoredWeight result;
  result.scheme = parse_scheme(scheme);
  const Weight checked = Weight::plain(matrix);
  result.name = checked.name();
  result.rows = checked.rows();
  result.columns = checked.columns();
  const auto [codes, scales, multiplier] = quantize_rows(matrix, result.scheme, {}, executor);
  result.codes =
      row_major_codes(codes, {.bits = bits_of(result.scheme.code), .row_bytes = codes.shape[1]});
  result.scales = {.tensor = scales, .block_stride = scales.shape[1], .group_stride = 1};
  if (scales.dtype == DType::E4M3) result.row_scales = {1 / multiplier};
  result.nbytes =
      codes.nbytes() + scales.nbytes() + std::ssize(result.row_scales) * size_of(DType::F32);
  return Weight(std::move(result));
}

}  // namespace sprat
