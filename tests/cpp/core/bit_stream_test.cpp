#include "core/bit_stream.h"

#include <gtest/gtest.h>

#include "core/sample_weight.h"

namespace sprat::core_test {
namespace {

TEST(BitStream, PacksAndUnpacksAsDefinedBitByBit) {
  Dice dice(1);
  for (int trial = 0; trial < 400; ++trial) {
    const int bits = dice.pick({2, 3, 4, 8});
    const int64_t count = dice.roll(1, 200);
    std::vector<uint8_t> codes(count);
    std::ranges::generate(codes, [&] { return dice.roll(0, (1 << bits) - 1); });
    std::vector<uint8_t> stream(ceil_div(count * bits, 8));
    for (int64_t bit = 0; bit < count * bits; ++bit) {
      stream[bit / 8] |= ((codes[bit / bits] >> (bit % bits)) & 1) << (bit % 8);
    }

    std::vector<uint8_t> packed(stream.size(), 0xFF);
    pack_codes(codes, bits, packed.data());
    ASSERT_EQ(packed, stream) << bits << " bits";

    const Range fields = dice.range(count);
    std::vector<uint8_t> unpacked(fields.size());
    unpack_codes(stream.data(), bits, fields, unpacked.data());
    ASSERT_EQ(unpacked, std::vector(codes.begin() + fields.begin, codes.begin() + fields.end));
  }
}

TEST(RowMajorCodes, MakesSignedCodesUnsigned) {
  // After one stray byte, the rows are {0, 7, -8, -1} and {1, 2, 3, -4}.
  const std::vector<uint8_t> bytes{0xAA, 0x70, 0xF8, 0x21, 0xC3};
  const auto source =
      row_major_codes(Tensor::owning(DType::U8, {5}, bytes),
                      {.bits = 4, .row_bytes = 2, .first_byte = 1, .is_signed = true});
  std::vector<uint8_t> tile(8, 99);
  source->read({0, 2}, {1, 4}, tile.data(), 4);
  EXPECT_EQ(tile, (std::vector<uint8_t>{15, 0, 7, 99, 10, 11, 4, 99}));
}

}  // namespace
}  // namespace sprat::core_test
