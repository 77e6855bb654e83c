#include "core/row_major_codes.h"

#include <cstring>
#include <utility>

namespace sprat {
namespace {

/// Reads only the bytes that hold the field, since the stream may end with it.
uint8_t field_at(const uint8_t* stream, int64_t index, int bits) {
  const int64_t first_bit = index * bits;
  const int shift = static_cast<int>(first_bit % 8);
  unsigned window = stream[first_bit / 8];
  if (shift + bits > 8) window |= stream[first_bit / 8 + 1] << 8;
  return static_cast<uint8_t>((window >> shift) & ((1U << bits) - 1));
}

void unpack_row(const uint8_t* __restrict stream, int bits, Range columns,
                uint8_t* __restrict out) {
  if (bits >= 8) {
    std::memcpy(out, stream + columns.begin * bits / 8, columns.size() * bits / 8);
    return;
  }
  int64_t done = 0;
  if (bits == 4) {  // The common case, in a form that vectorizes.
    if (columns.begin % 2 != 0) out[done++] = field_at(stream, columns.begin, bits);
    const uint8_t* pairs = stream + (columns.begin + done) / 2;
    const int64_t pair_count = (columns.size() - done) / 2;
    for (int64_t i = 0; i < pair_count; ++i) {
      out[done + 2 * i] = pairs[i] & 15;
      out[done + 2 * i + 1] = pairs[i] >> 4;
    }
    done += 2 * pair_count;
  }
  for (; done < columns.size(); ++done) out[done] = field_at(stream, columns.begin + done, bits);
}

class RowMajorCodes final : public CodeSource {
 public:
  RowMajorCodes(Tensor tensor, RowMajorLayout layout)
      : tensor_(std::move(tensor)), layout_(layout) {}

  void read(Range rows, Range columns, uint8_t* out, int64_t out_stride) const override {
    const auto* first = reinterpret_cast<const uint8_t*>(tensor_.data) + layout_.first_byte;
    for (int64_t row = rows.begin; row < rows.end; ++row, out += out_stride) {
      unpack_row(first + row * layout_.row_bytes, layout_.bits, columns, out);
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
