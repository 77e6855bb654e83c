#include "core/row_major_codes.h"

#include <utility>

#include "core/bit_stream.h"

namespace sprat {
namespace {

class RowMajorCodes final : public CodeSource {
 public:
  RowMajorCodes(Tensor tensor, RowMajorLayout layout)
      : tensor_(std::move(tensor)), layout_(layout) {}

  void read(Range rows, Range columns, uint8_t* out, int64_t out_stride) const override {
    const auto* first = reinterpret_cast<const uint8_t*>(tensor_.data) + layout_.first_byte;
    for (int64_t row = rows.begin; row < rows.end; ++row, out += out_stride) {
      unpack_codes(first + row * layout_.row_bytes, layout_.bits, columns, out);
      if (!layout_.is_signed) continue;
      const auto top_bit = static_cast<uint8_t>(1 << (layout_.bits - 1));
      for (int64_t i = 0; i < columns.size(); ++i) out[i] ^= top_bit;
    }
  }

 private:
  Tensor tensor_;
  RowMajorLayout layout_;
};

}  // namespace

std::shared_ptr<const CodeSource> row_major_codes(Tensor tensor, RowMajorLayout layout) {
  return std::make_shared<RowMajorCodes>(std::move(tensor), layout);
}

}  // namespace sprat
