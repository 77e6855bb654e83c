// The tiled readers against bit-by-bit definitions, at sizes that span several tiles.

#include "checkpoint/code_sources.h"

#include "checkpoint/sketch.h"
#include "support/dice.h"

namespace sprat {
namespace {

Tensor random_matrix(DType dtype, int64_t rows, int64_t columns) {
  test::Dice dice(3);
  std::vector<uint8_t> bytes(rows * columns * size_of(dtype));
  for (uint8_t& byte : bytes) byte = dice.roll(0, 255);
  return Tensor::owning(dtype, {rows, columns}, std::move(bytes));
}

/// Compares the whole and some random tiles with `byte_at(row, byte of the unpacked row)`.
template <class Definition>
void expect_tiles(const CodeSource& source, int64_t rows, int64_t columns, int code_bytes,
                  const Definition& byte_at) {
  test::Dice dice(7);
  for (int round = 0; round < 12; ++round) {
    const Range band = round == 0 ? Range{0, rows} : dice.range(rows);
    const Range run = round == 0 ? Range{0, columns} : dice.range(columns);
    const int64_t stride = run.size() * code_bytes + 3;
    std::vector<uint8_t> found(band.size() * stride, 0xAB);
    std::vector<uint8_t> wanted = found;
    source.read(band, run, found.data(), stride);
    for (int64_t row = 0; row < band.size(); ++row) {
      for (int64_t i = 0; i < run.size() * code_bytes; ++i) {
        wanted[row * stride + i] = byte_at(band.begin + row, run.begin * code_bytes + i);
      }
    }
    ASSERT_TRUE(found == wanted) << "round " << round;
  }
}

TEST(CodeSources, TransposedStreams) {
  for (const auto& layout : {std::pair(I32, 2),
                             {I32, 3},
                             {I32, 4},
                             {I32, 8},
                             {U8, 4},
                             {E4M3, 8},
                             {BF16, 16},
                             {F32, 32}}) {
    const int bits = layout.second;
    const int size = size_of(layout.first);
    SCOPED_TRACE(text("{} bits in {} bytes", bits, size));
    constexpr int64_t kRows = 70;
    const Tensor matrix = random_matrix(layout.first, 301, kRows);
    const int field_bits = std::min(bits, 8);
    expect_tiles(*checkpoint::transposed_codes(matrix, bits), kRows, 301 * 8 * size / bits,
                 (bits + 7) / 8, [&](int64_t row, int64_t field) {
                   int value = 0;
                   for (int bit = 0; bit < field_bits; ++bit) {
                     const int64_t at = field * field_bits + bit;
                     const std::byte byte =
                         matrix.data[(at / 8 / size * kRows + row) * size + at / 8 % size];
                     value |= (static_cast<int>(byte) >> (at % 8) & 1) << bit;
                   }
                   return value;
                 });
  }
}

TEST(CodeSources, InterleavedNibblesAndTheirAlternateRows) {
  const Tensor matrix = random_matrix(I32, 1100, 19);
  const auto code_at = [&](int64_t row, int64_t column) {
    constexpr int kOrder[] = {0, 2, 4, 6, 1, 3, 5, 7};
    const auto nibble = std::ranges::find(kOrder, row % 8) - std::begin(kOrder);
    return load_unaligned<uint32_t>(matrix.data + 4 * (column * 19 + row / 8)) >> (4 * nibble) & 15;
  };
  const auto source = checkpoint::interleaved_nibble_codes(matrix);
  expect_tiles(*source, 19 * 8, 1100, 1, code_at);
  expect_tiles(*checkpoint::alternate_rows(source, 1, 1), 19 * 4, 1100, 1,
               [&](int64_t row, int64_t column) { return code_at(2 * row + 1, column); });
}

}  // namespace
}  // namespace sprat
