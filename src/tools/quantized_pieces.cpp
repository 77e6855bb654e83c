#include "tools/quantized_pieces.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <utility>

#include "core/arithmetic.h"
#include "core/text.h"
#include "quantize/rows.h"
#include "tools/output_config.h"

namespace sprat::tools {

/// Matrices that engines fuse into one product, which has one NVFP4 global scale.
class FusedMatrices {
 public:
  void add(const Matrix& matrix) { members_.push_back(&matrix); }

  float largest_magnitude(const Catalog& catalog, Pacer& pacer) {
    std::mutex raising;
    for (const Matrix* matrix : std::exchange(members_, {})) {
      const Weight weight = catalog.weight(matrix->name);
      pacer.for_each_band(weight.rows(), kLeastBandRows, weight.nbytes(), [&](Range band) {
        // A value that is not finite is refused when its matrix is rounded.
        const float magnitude = larger_magnitude(0, plain_rows(weight, band).to_floats());
        const std::scoped_lock lock(raising);
        largest_ = std::max(largest_, magnitude);
      });
    }
    return largest_;
  }

 private:
  std::vector<const Matrix*> members_;  ///< Those not yet measured.
  float largest_ = 0;
};

namespace {

/// Codes, scales, and then what the format adds.
std::vector<Tensor> quantized_slots(const Matrix& matrix, const Scheme& scheme) {
  const int64_t rows = matrix.outline.rows;
  const int64_t columns = matrix.outline.columns;
  const auto named = [&](std::string_view suffix) { return text("{}.{}", matrix.name, suffix); };
  const DType scale_type = scale_type_for(scheme, type_of_plain(matrix.outline.scheme.code));
  const Tensor scales =
      slot(named("weight_scale"), scale_type == DType::E8M0 ? DType::U8 : scale_type,
           {ceil_div(rows, scheme.block_rows),
            scheme.group_size == 0 ? 1 : ceil_div(columns, scheme.group_size)});
  if (format_of(scheme) == "pack-quantized") {
    const int64_t words = ceil_div(columns * bits_of(scheme.code), 32);
    return {slot(named("weight_packed"), DType::I32, {rows, words}), scales,
            slot(named("weight_shape"), DType::I64, {2})};
  }
  if (scheme.code != Code::E2M1) {
    const DType dtype = is_integer(scheme.code) ? DType::I8 : DType::E4M3;
    return {slot(named("weight"), dtype, {rows, columns}), scales};
  }
  std::vector slots{slot(named("weight_packed"), DType::U8, {rows, columns / 2}), scales};
  if (scale_type == DType::E4M3)
    slots.push_back(slot(named("weight_global_scale"), DType::F32, {1}));
  return slots;
}

/// Rows of `row_bytes`, padded with zeros. Bytes of a signed type lose their offset.
std::vector<uint8_t> stored_codes(const Tensor& codes, DType dtype, int64_t row_bytes) {
  const auto* source = reinterpret_cast<const uint8_t*>(codes.data);
  const int64_t used = codes.shape[1];
  std::vector<uint8_t> bytes(codes.shape[0] * row_bytes);
  for (int64_t row = 0; row < codes.shape[0]; ++row) {
    std::copy_n(source + row * used, used, &bytes[row * row_bytes]);
  }
  if (dtype == DType::I8) {
    uint8_t* signs = bytes.data();
    const size_t count = bytes.size();
#pragma omp simd
    for (size_t i = 0; i < count; ++i) signs[i] ^= 0x80;
  }
  return bytes;
}

void write_quantized(const Catalog& catalog, const Matrix& matrix, const Scheme& scheme,
                     FusedMatrices* fused, const Sink& sink) {
  const Weight weight = catalog.weight(matrix.name);
  const std::vector<Tensor> slots = quantized_slots(matrix, scheme);
  const int64_t row_bytes = slots[0].nbytes() / weight.rows();
  const int64_t block_bytes = slots[1].nbytes() / slots[1].shape[0];
  std::optional<float> largest;
  if (fused != nullptr) largest = fused->largest_magnitude(catalog, sink.pacer);
  const int64_t step = std::max(kLeastBandRows, scheme.block_rows);
  sink.pacer.for_each_band(weight.rows(), step, weight.nbytes(), [&](Range band) {
    const QuantizedRows rounded =
        quantize_rows(plain_rows(weight, band), scheme, {band.begin, largest}, serial_executor());
    sink.write(0, band.begin * row_bytes, stored_codes(rounded.codes, slots[0].dtype, row_bytes));
    sink.write(1, band.begin / scheme.block_rows * block_bytes, data_of(rounded.scales));
    if (largest && band.begin == 0) sink.write(2, 0, std::array{rounded.multiplier});
  });
  if (slots[0].dtype == DType::I32) sink.write(2, 0, std::array{weight.rows(), weight.columns()});
}

}  // namespace

Piece QuantizedPieces::piece_for(const Catalog& catalog, const Matrix& matrix,
                                 const Scheme& scheme) {
  std::shared_ptr<FusedMatrices> fused;
  if (scheme.scale_type == DType::E4M3) {
    std::shared_ptr<FusedMatrices>& shared = fused_[first_of_fused(matrix.name)];
    if (!shared) shared = std::make_shared<FusedMatrices>();
    fused = shared;
    fused->add(matrix);
  }
  return {quantized_slots(matrix, scheme), matrix.outline.nbytes * (fused ? 2 : 1),
          [&catalog, &matrix, &scheme, fused](const Sink& sink) {
            write_quantized(catalog, matrix, scheme, fused.get(), sink);
          }};
}

}  // namespace sprat::tools
