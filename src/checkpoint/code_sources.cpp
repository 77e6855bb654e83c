#include "checkpoint/code_sources.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "core/bit_stream.h"

namespace sprat::checkpoint {
namespace {

/// A width that every CPU has.
constexpr size_t kVectorBytes = 16;

template <class Element>
struct Lanes {
  static constexpr size_t kCount = kVectorBytes / sizeof(Element);
  using Vector [[gnu::vector_size(kVectorBytes)]] = Element;
  /// Not a `std::array`, whose template argument would lose the attribute.
  struct Square {
    Vector rows[kCount];
  };

  /// Elements of `a` and `b` in turn, from their first or second halves.
  template <size_t kHalf, size_t... kIndices>
  static Vector zip(Vector a, Vector b, std::index_sequence<kIndices...> /*lanes*/) {
    return __builtin_shufflevector(a, b,
                                   (kHalf * kCount / 2 + kIndices / 2 + kIndices % 2 * kCount)...);
  }

  /// A round rotates the bits of each element's (row, column) by one, so log2(kCount) swap them.
  [[gnu::always_inline]] static void transpose(Square& square) {
    constexpr std::make_index_sequence<kCount> kLanes;
#pragma GCC unroll 4
    for (size_t done = 1; done < kCount; done *= 2) {
      const Square old = square;
#pragma GCC unroll 8
      for (size_t i = 0; i < kCount / 2; ++i) {
        square.rows[2 * i] = zip<0>(old.rows[i], old.rows[i + kCount / 2], kLanes);
        square.rows[2 * i + 1] = zip<1>(old.rows[i], old.rows[i + kCount / 2], kLanes);
      }
    }
  }
};

/// Transposes a matrix of `Element` a tile at a time, through a buffer that stays in the
/// first-level cache. Each visit to a stored row takes a cache line's worth.
template <class Element>
class TileTransposer {
 public:
  static constexpr int64_t kLines = 64 / sizeof(Element);
  static constexpr int64_t kLineLength = 256;

  explicit TileTransposer(const Tensor& matrix)
      : data_(matrix.data), rows_(matrix.shape[0]), row_bytes_(matrix.shape[1] * kBytes) {}

  /// Makes a line of each of at most `kLines` stored columns, from at most `kLineLength` rows.
  void load(Range rows, Range columns) {
    const int64_t row_bytes = row_bytes_;
    const int64_t width = columns.size() * kBytes;
    const int64_t square_lines = columns.size() / kSide * kSide;
    for (int64_t first = 0; first < rows.size(); first += kSide) {
      const int64_t height = std::min(kSide, rows.size() - first);
      const std::byte* source = data_ + (rows.begin + first) * row_bytes + columns.begin * kBytes;
      // Rows are too far apart for the hardware to see a pattern. They also tend to share a set of
      // the first-level cache, so they wait in the second.
      const int64_t rows_left = rows_ - rows.begin - first;
      for (int64_t row = kRowsAhead; row < std::min(kRowsAhead + height, rows_left); ++row) {
        __builtin_prefetch(source + row * row_bytes, 0, 2);
        __builtin_prefetch(source + row * row_bytes + width - 1, 0, 2);
      }
      const int64_t fast_lines = height == kSide ? square_lines : 0;
      for (int64_t line = 0; line < fast_lines; line += kSide) load_square(source, first, line);
      for (int64_t line = fast_lines; line < columns.size(); ++line) {
        for (int64_t row = 0; row < height; ++row) {
          lines_[line][first + row] =
              load_unaligned<Element>(source + row * row_bytes + line * kBytes);
        }
      }
    }
  }

  const uint8_t* line(int64_t index) const {
    return reinterpret_cast<const uint8_t*>(lines_[index].data());
  }

 private:
  static constexpr int64_t kBytes = sizeof(Element);
  static constexpr int64_t kRowsAhead = 32;
  static constexpr int64_t kSide = Lanes<Element>::kCount;

  /// `source` is the start of the tile's row `first_row`.
  void load_square(const std::byte* source, int64_t first_row, int64_t first_line) {
    typename Lanes<Element>::Square square;
    for (int64_t i = 0; i < kSide; ++i) {
      std::memcpy(&square.rows[i], source + i * row_bytes_ + first_line * kBytes, kVectorBytes);
    }
    Lanes<Element>::transpose(square);
    for (int64_t i = 0; i < kSide; ++i) {
      std::memcpy(&lines_[first_line + i][first_row], &square.rows[i], kVectorBytes);
    }
  }

  const std::byte* data_;
  int64_t rows_;
  int64_t row_bytes_;
  /// The extra cache line keeps the lines out of each other's cache sets.
  std::array<std::array<Element, kLineLength + kLines>, kLines> lines_;
};

/// Calls `visit` with the parts of `range` between multiples of `step`.
template <class Visitor>
void for_each_part(Range range, int64_t step, const Visitor& visit) {
  for (int64_t begin = range.begin, end = 0; begin < range.end; begin = end) {
    end = std::min(begin - begin % step + step, range.end);
    visit(Range{begin, end});
  }
}

template <class Element>
class TransposedCodes final : public CodeSource {
 public:
  TransposedCodes(Tensor matrix, int bits) : matrix_(std::move(matrix)), bits_(bits) {}

  void read(Range rows, Range columns, uint8_t* out, int64_t out_stride) const override {
    using Tile = TileTransposer<Element>;
    constexpr int64_t kElementBits = 8 * sizeof(Element);
    // A multiple of 32 codes, so that every tile starts with an element.
    const int64_t tile_codes = Tile::kLineLength * kElementBits / bits_ / 32 * 32;
    const int64_t code_bytes = ceil_div(bits_, 8);
    Tile tile(matrix_);
    for_each_part(columns, tile_codes, [&](Range codes) {
      const int64_t origin = codes.begin - codes.begin % 32;
      const Range elements{origin * bits_ / kElementBits,
                           ceil_div(codes.end * bits_, kElementBits)};
      for_each_part(rows, Tile::kLines, [&](Range band) {
        tile.load(elements, band);
        for (int64_t row = band.begin; row < band.end; ++row) {
          unpack_codes(
              tile.line(row - band.begin), bits_, {codes.begin - origin, codes.end - origin},
              out + (row - rows.begin) * out_stride + (codes.begin - columns.begin) * code_bytes);
        }
      });
    });
  }

 private:
  Tensor matrix_;
  int bits_;
};

class InterleavedNibbleCodes final : public CodeSource {
 public:
  explicit InterleavedNibbleCodes(Tensor words) : bytes_(std::move(words)) {
    bytes_.dtype = DType::U8;
    bytes_.shape[1] *= kWordBytes;
  }

  void read(Range rows, Range columns, uint8_t* out, int64_t out_stride) const override {
    using Tile = TileTransposer<uint8_t>;
    constexpr int kRowOfLowNibble[] = {0, 4, 1, 5};
    const Range all_bytes{rows.begin / 8 * kWordBytes, ceil_div(rows.end, 8) * kWordBytes};
    Tile tile(bytes_);
    for_each_part(columns, Tile::kLineLength, [&](Range part) {
      for_each_part(all_bytes, Tile::kLines, [&](Range bytes) {
        tile.load(part, bytes);
        for (int64_t byte = bytes.begin; byte < bytes.end; ++byte) {
          for (const int half : {0, 1}) {
            const int64_t row =
                byte / kWordBytes * 8 + kRowOfLowNibble[byte % kWordBytes] + 2 * half;
            if (row < rows.begin || row >= rows.end) continue;
            take_nibbles(tile.line(byte - bytes.begin), part.size(), half == 1,
                         out + (row - rows.begin) * out_stride + (part.begin - columns.begin));
          }
        }
      });
    });
  }

 private:
  static constexpr int64_t kWordBytes = 4;

  static void take_nibbles(const uint8_t* __restrict bytes, int64_t count, bool is_high,
                           uint8_t* __restrict out) {
    if (!is_high) {
      for (int64_t i = 0; i < count; ++i) out[i] = bytes[i] & 15;
    } else {
      for (int64_t i = 0; i < count; ++i) out[i] = bytes[i] >> 4;
    }
  }

  Tensor bytes_;
};

class AlternateRows final : public CodeSource {
 public:
  AlternateRows(std::shared_ptr<const CodeSource> source, int64_t first, int code_bytes)
      : source_(std::move(source)), first_(first), code_bytes_(code_bytes) {}

  void read(Range rows, Range columns, uint8_t* out, int64_t out_stride) const override {
    // A transposed source is slow at single rows, so the unwanted ones are read too.
    constexpr int64_t kBandRows = 64;
    constexpr int64_t kPartColumns = 1024;
    const int64_t stride = std::min(kPartColumns, columns.size()) * code_bytes_;
    std::vector<uint8_t> pairs(2 * std::min(kBandRows, rows.size()) * stride);
    for_each_part(rows, kBandRows, [&](Range band) {
      for_each_part(columns, kPartColumns, [&](Range part) {
        source_->read({2 * band.begin, 2 * band.end}, part, pairs.data(), stride);
        uint8_t* corner = out + (band.begin - rows.begin) * out_stride +
                          (part.begin - columns.begin) * code_bytes_;
        for (int64_t row = 0; row < band.size(); ++row) {
          std::copy_n(&pairs[(2 * row + first_) * stride], part.size() * code_bytes_,
                      corner + row * out_stride);
        }
      });
    });
  }

 private:
  std::shared_ptr<const CodeSource> source_;
  int64_t first_;
  int code_bytes_;
};

}  // namespace

std::shared_ptr<const CodeSource> transposed_codes(Tensor matrix, int bits) {
  switch (size_of(matrix.dtype)) {
    case 1: return std::make_shared<TransposedCodes<uint8_t>>(std::move(matrix), bits);
    case 2: return std::make_shared<TransposedCodes<uint16_t>>(std::move(matrix), bits);
    default: return std::make_shared<TransposedCodes<uint32_t>>(std::move(matrix), bits);
  }
}

std::shared_ptr<const CodeSource> interleaved_nibble_codes(Tensor matrix) {
  return std::make_shared<InterleavedNibbleCodes>(std::move(matrix));
}

std::shared_ptr<const CodeSource> alternate_rows(std::shared_ptr<const CodeSource> source,
                                                 int64_t first, int code_bytes) {
  return std::make_shared<AlternateRows>(std::move(source), first, code_bytes);
}

}  // namespace sprat::checkpoint
