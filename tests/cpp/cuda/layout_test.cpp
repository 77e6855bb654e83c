// The packed image, read back on the host by the rules in layout.h. These need no GPU.

#include <gtest/gtest.h>

#include "core/text.h"
#include "cuda/pack.h"
#include "support/gpu_image.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

PackedImage image_of(const Weight& weight) {
  return pack_image({Segment::split({&weight, 1}).front()});
}

/// `place` counts the word's nibbles as they lie for an integer code.
float e2m1_at(uint32_t word, int place) {
  constexpr int kBits[4][4] = {{6, 7, 8, 15}, {9, 10, 11, 18}, {12, 13, 14, 21}, {3, 4, 0, 1}};
  int code = 0;
  for (int i = 0; i < 4; ++i) {
    code |= static_cast<int>(word >> (kBits[place % 4][i] + place / 4 * 16) % 32 & 1) << i;
  }
  return e2m1_to_float(code);
}

/// The value of a code of a tile, which starts at `codes`.
float value_at(Code code, const std::byte* codes, int row, int column) {
  const int lane = row / 2 * 4 + column % 8 / 2;
  const int upper = column % 16 / 8;
  const int odd = column % 2;
  const int bits = bits_of(code);
  // Which of the lane's eight codes in this step it is.
  int place = (upper * 2 + row % 2) * 2 + odd;
  if (bits == 4) place = (odd * 2 + upper) * 2 + row % 2;
  const int bit = (column / 16 * 8 + place) * bits;
  const std::byte* at = codes + (bit / 128 * 32 + lane) * 16 + bit % 128 / 8;
  if (bits == 8) at = codes + row % 2 * 1024 + column / 16 * 128 + lane * 4 + odd * 2 + upper;
  const auto byte = static_cast<uint8_t>(*at);
  const uint8_t nibble = byte >> (bit % 8) & 15;
  switch (code) {
    case Code::Int4: return nibble;
    case Code::E2M1: return e2m1_at(load_unaligned<uint32_t>(at - place / 2), place);
    case Code::Int8: return static_cast<float>(static_cast<int8_t>(byte) + 128);
    case Code::E4M3: return e4m3_to_float(byte);
    case Code::BF16: return bf16_to_float(load_unaligned<uint16_t>(at));
    case Code::F16: return f16_to_float(load_unaligned<uint16_t>(at));
    default: return load_unaligned<float>(at);
  }
}

float scale_at(const cuda::PackedShape& shape, const std::byte* factors, int slot) {
  const std::byte* at = factors + slot * shape.tile.scale_bytes;
  if (shape.tile.scale_bytes == 0) return 1;
  if (shape.tile.scale_bytes == 4) return load_unaligned<float>(at);
  if (shape.tile.scale_bytes == 2) return f16_to_float(load_unaligned<uint16_t>(at));
  const auto byte = static_cast<uint8_t>(*at);
  return shape.format().narrow_scale_type() == cuda::ScaleType::E5M3
             ? f16_to_float(byte << 7) / 0x1p14F
             : bf16_to_float(byte << 7);
}

float weight_at(const PackedImage& image, int row, int packed_column) {
  const cuda::PackedShape& shape = image.shape;
  const cuda::Format format = shape.format();
  const int column = packed_column % format.chunk_columns();
  const int tile = row % 64 / 16;
  const std::byte* share =
      image.data.get() +
      (row / 64 * shape.chunks + packed_column / format.chunk_columns()) * 4 * shape.tile.bytes;
  const std::byte* factors = share + 4 * format.code_bytes() + tile * shape.tile.factor_bytes;
  const int runs = format.chunk_columns() >> shape.tile.run_shift;
  const int slot =
      ((row % 16 / 2 & shape.tile.pair_mask) * runs + (column >> shape.tile.run_shift)) * 2 +
      row % 2;
  const int zero = shape.tile.has_zeros()
                       ? static_cast<int>(factors[shape.tile.zeros_offset + slot])
                       : midpoint(format.code);
  const auto terms = load_unaligned<cuda::RowTerms>(image.data.get() + shape.row_terms_offset +
                                                    row / 2 * sizeof(cuda::RowTerms));
  const float value = value_at(format.code, share + tile * format.code_bytes(), row % 16, column);
  return (value - zero) * scale_at(shape, factors, slot) * terms.scale[row % 2];
}

void expect_lossless(const Weight& weight) {
  const PackedImage image = image_of(weight);
  const std::vector<float> dense = weight.dequantize();
  const size_t sources = image.shape.source_columns_offset;
  int64_t columns_seen = 0;
  for (int packed = 0; packed < image.shape.packed_columns(); ++packed) {
    const int column =
        sources == 0 ? packed : load_unaligned<int32_t>(&image.data[sources + 4 * packed]);
    const bool is_padding = column < 0 || column >= weight.columns();
    columns_seen += is_padding ? 0 : 1;
    for (int row = 0; row < weight.rows(); ++row) {
      ASSERT_FLOAT_EQ(weight_at(image, row, packed),
                      is_padding ? 0 : dense[row * weight.columns() + column])
          << text("{}, row {}, packed column {}", to_string(weight.scheme()), row, packed);
    }
  }
  EXPECT_EQ(columns_seen, weight.columns());
}

TEST(GpuLayout, HoldsAnyWeightOrSliceWithoutLoss) {
  for (int seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const Weight weight =
        random_weight(dice, any_scheme(dice), dice.roll(1, 90), dice.roll(1, 400));
    expect_lossless(dice.flip()
                        ? weight
                        : weight.slice(dice.range(weight.rows()), dice.range(weight.columns())));
  }
}

TEST(GpuLayout, WidensScalesThatTheNarrowTypeCannotHold) {
  Dice dice(1);
  for (const Scheme& scheme : {schemes::kInt4G32, schemes::kNvfp4, schemes::kMxfp4}) {
    StoredWeight stored = random_stored_weight(dice, scheme, 130, 256);
    EXPECT_LT(image_of(Weight(stored)).shape.tile.scale_bytes, 4);
    Tensor& tensor = stored.scales.tensor;
    std::vector<float> scales = tensor.to_floats();
    scales.rbegin()[0] = scheme.scale_type == DType::E4M3 ? -1 : 0x1p-100F;
    scales.rbegin()[1] = scheme.scale_type == DType::E4M3 ? 1 : 0x1p30F;
    tensor = tensor_of(tensor.dtype, tensor.shape, scales);
    EXPECT_EQ(image_of(Weight(stored)).shape.tile.scale_bytes, 4) << to_string(scheme);
    expect_lossless(Weight(stored));
  }
}

TEST(GpuLayout, KeepsOnePieceOfBlockScalesForATile) {
  Dice dice(3);
  const Weight weight = random_weight(dice, schemes::kFp8Block, 336, 300);
  const auto factor_bytes = [&](Range rows) {
    const Weight slice = weight.slice(rows, {0, weight.columns()});
    expect_lossless(slice);
    return image_of(slice).shape.tile.factor_bytes;
  };
  EXPECT_EQ(factor_bytes({0, 336}), 16);
  EXPECT_EQ(factor_bytes({64, 208}), 16);
  EXPECT_GT(factor_bytes({0, 330}), 16);   // The last tile has padding.
  EXPECT_GT(factor_bytes({24, 200}), 16);  // A tile spans two blocks.
}

TEST(GpuLayout, TakesLittleMoreThanTheStoredBytes) {
  Dice dice(2);
  for (const Scheme& scheme : schemes::kAll) {
    for (const int64_t columns : {1536, 2880, 4096}) {
      if (columns % std::max<int64_t>(scheme.group_size, 1) != 0) continue;
      const Weight weight = random_weight(dice, scheme, 256, columns);
      const size_t table_bytes = scheme.act_order ? 4 * columns : 0;  // Which g_idx takes too.
      EXPECT_LE(image_of(weight).shape.bytes, (weight.nbytes() + table_bytes) * 105 / 100)
          << to_string(scheme) << ", " << columns << " columns";
    }
  }
}

}  // namespace
}  // namespace sprat::test
