#pragma once

// One thread of the conversion kernel. cpu/layout.h and cuda/layout.h describe the two layouts.

#include "cuda/e2m1_bits.h"
#include "cuda/scales.h"
#include "hybrid/conversion.h"

#ifdef __CUDA_ARCH__
#define SPRAT_UNROLL _Pragma("unroll")
#else
#define SPRAT_UNROLL
#endif

namespace sprat::hybrid {

static_assert(cpu::kPanelRows == cuda::kPanelRows);

/// A unit is 8 words from each of two neighbouring rows on the CPU, and on the GPU four pieces: one
/// for each of those rows' lanes, or with 8-bit codes one for each row and step.
template <int kBits>
struct Unit {
  static constexpr int kWords = 16;
  static constexpr int kRowWords = kWords / 2;
  static constexpr int kWordColumns = 32 / kBits;
  static constexpr int kColumns = kRowWords * kWordColumns;

  struct Bit {
    int word;
    int shift;
  };

  SPRAT_INLINE static constexpr Bit on_cpu(int row, int column) {
    const int word = row * kRowWords + column / kWordColumns;
    if (kBits == 4) return {word, column % 4 * 8 + column % 8 / 4 * 4};
    return {word, column % kWordColumns * kBits};
  }

  SPRAT_INLINE static constexpr Bit on_gpu(int row, int column) {
    const int lane = column % 8 / 2 * cuda::kPieceWords;
    const int byte = column % 2 * 2 + column % 16 / 8;
    if (kBits == 4) return {lane + column / 16, byte * 8 + row * 4};
    if (kBits == 8) return {(row * 2 + column / 16) * cuda::kPieceWords + column % 8 / 2, byte * 8};
    if (kBits == 16) return {lane + column / 8 * 2 + row, column % 2 * 16};
    return {lane + row * 2 + column % 2, 0};
  }

  /// The place in its tile of a unit's piece.
  SPRAT_INLINE static constexpr int place_of_piece(int unit, int pair, int piece) {
    constexpr int kRowSteps = 8;
    if (kBits != 8) return unit * cuda::kWarpLanes + pair * 4 + piece;
    return (piece / 2 * kRowSteps + unit * 2 + piece % 2) * cuda::kTileRowPairs + pair;
  }

  template <Direction kDirection>
  SPRAT_INLINE Unit moved() const {
    Unit result{};
    SPRAT_UNROLL
    for (int code = 0; code < 2 * kColumns; ++code) {
      const Bit cpu = on_cpu(code % 2, code / 2);
      const Bit gpu = on_gpu(code % 2, code / 2);
      const Bit from = kDirection == Direction::ToGpu ? cpu : gpu;
      const Bit to = kDirection == Direction::ToGpu ? gpu : cpu;
      result.words[to.word] |= (words[from.word] >> from.shift & ~0U >> (32 - kBits)) << to.shift;
    }
    return result;
  }

  uint32_t words[kWords];
};

/// One row of a CPU weight.
class CpuRow {
 public:
  SPRAT_INLINE CpuRow(const Conversion::Source& source, std::byte* slot, int row)
      : layout_(source.layout),
        panel_(slot + source.offset + row / cpu::kPanelRows * layout_.panel_bytes),
        row_(row % cpu::kPanelRows) {}

  /// The GPU pads rows further.
  SPRAT_INLINE bool holds(int column) const { return column < layout_.columns; }
  SPRAT_INLINE bool starts_run(int column) const {
    return holds(column) && (column & (layout_.run_length - 1)) == 0;
  }

  SPRAT_INLINE uint32_t& word(int column) const {
    return reinterpret_cast<uint32_t*>(header(column) + layout_.header_bytes +
                                       (column & (layout_.run_length - 1)) *
                                           int64_t{layout_.column_bytes})[row_];
  }

  SPRAT_INLINE uint8_t zero(int column) const {
    return layout_.header.has_zeros ? zeros(column)[row_] : midpoint(layout_.code);
  }
  SPRAT_INLINE void set_zero(int column, uint8_t zero) const {
    if (layout_.header.has_zeros) zeros(column)[row_] = zero;
  }

  SPRAT_INLINE float scale(int column) const {
    switch (layout_.header.scale_type) {
      case DType::F16: return f16_to_float(scale_as<uint16_t>(column));
      case DType::BF16: return bf16_to_float(scale_as<uint16_t>(column));
      case DType::E4M3: return e4m3_to_float(scale_as<uint8_t>(column));
      case DType::E8M0: return e8m0_to_float(scale_as<uint8_t>(column));
      default: return scale_as<float>(column);
    }
  }
  SPRAT_INLINE void set_scale(int column, float scale) const {
    switch (layout_.header.scale_type) {
      case DType::F16: scale_as<uint16_t>(column) = float_to_f16(scale); break;
      case DType::BF16: scale_as<uint16_t>(column) = float_to_bf16(scale); break;
      case DType::E4M3: scale_as<uint8_t>(column) = float_to_e4m3(scale); break;
      case DType::E8M0: scale_as<uint8_t>(column) = float_to_e8m0(scale); break;
      default: scale_as<float>(column) = scale;
    }
  }

  SPRAT_INLINE float& row_scale() const {
    return reinterpret_cast<float*>(panel_ + layout_.runs_bytes)[row_];
  }
  /// Null if the weight has none.
  SPRAT_INLINE float* bias() const {
    return layout_.has_bias ? &row_scale() + cpu::kPanelRows : nullptr;
  }

 private:
  /// Padding past the last run takes that run's factors.
  SPRAT_INLINE std::byte* header(int column) const {
    const int held = holds(column) ? column : static_cast<int>(layout_.columns) - 1;
    const int64_t run = held / layout_.run_length;
    return panel_ +
           run * (layout_.header_bytes + int64_t{layout_.run_length} * layout_.column_bytes);
  }
  SPRAT_INLINE uint8_t* zeros(int column) const {
    return reinterpret_cast<uint8_t*>(header(column) + layout_.header.scale_bytes);
  }
  template <class Stored>
  SPRAT_INLINE Stored& scale_as(int column) const {
    return reinterpret_cast<Stored*>(header(column))[row_];
  }

  const cpu::Layout& layout_;
  std::byte* panel_;
  int row_;
};

/// Converts a share: one chunk of one panel of an image. It takes a thread for each row.
template <Direction kDirection>
class ShareConverter {
 public:
  SPRAT_INLINE ShareConverter(const Conversion& job, int expert, int panel, int chunk)
      : job_(job),
        slot_(job.slots[expert]),
        image_(job.images[expert]),
        outline_(job.outlines[expert] + job.outline_offset),
        panel_(panel),
        chunk_(chunk) {}

  SPRAT_INLINE void run(int thread) const {
    switch (bits_of(job_.format.code)) {
      case 4: codes<4>(thread); break;
      case 8: codes<8>(thread); break;
      case 16: codes<16>(thread); break;
      default: codes<32>(thread);
    }
    factors(thread);
    if (chunk_ != 0) return;
    row_terms(thread);
    if (kToGpu) input_sections(thread);
  }

 private:
  static constexpr bool kToGpu = kDirection == Direction::ToGpu;

  struct alignas(cuda::kPieceBytes) Piece {
    uint32_t words[cuda::kPieceWords];
  };

  SPRAT_INLINE CpuRow cpu_row(int row) const {
    const int index = panel_ * cuda::kPanelRows + row;
    return {job_.sources[job_.is_interleaved ? index % 2 : 0], slot_,
            job_.is_interleaved ? index / 2 : index};
  }

  SPRAT_INLINE std::byte* share() const {
    return image_ + (int64_t{panel_} * job_.chunks + chunk_) * cuda::kPanelTiles * job_.tile.bytes;
  }

  SPRAT_INLINE int first_column() const { return chunk_ * job_.format.chunk_columns(); }

  /// Takes a row's scales into the GPU's range, or out of it.
  SPRAT_INLINE float normalizer(int row, bool inverse = false) const {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): it is a number
    const int exponent = reinterpret_cast<const int8_t*>(outline_)[panel_ * cuda::kPanelRows + row];
    return power_of_two(kToGpu != inverse ? -exponent : exponent);
  }

  /// How the GPU spells a CPU word's codes, or the reverse.
  template <int kBits>
  SPRAT_INLINE uint32_t respelled(uint32_t word, int row) const {
    if (kBits == 32) return bits_as<uint32_t>(bits_as<float>(word) * normalizer(row));
    return kBits == 8 && job_.format.code == Code::Int8 ? word ^ 0x80808080 : word;
  }

  /// The same for the bits of a GPU word.
  template <int kBits>
  SPRAT_INLINE uint32_t shuffled(uint32_t word) const {
    if (kBits != 4 || job_.format.code != Code::E2M1) return word;
    return kToGpu ? cuda::spread_e2m1(word) : cuda::gather_e2m1(word);
  }

  template <int kBits>
  SPRAT_INLINE void codes(int thread) const {
    using Codes = Unit<kBits>;
    constexpr int kPairs = cuda::kPanelRows / 2;
    constexpr uint32_t kEachCode = ~0U / (~0U >> (32 - kBits));
    const int pair = thread % kPairs;
    const CpuRow rows[] = {cpu_row(2 * pair), cpu_row(2 * pair + 1)};
    auto* tile =
        reinterpret_cast<Piece*>(share() + pair / cuda::kTileRowPairs * job_.format.code_bytes());
    for (int unit = thread / kPairs; unit * Codes::kColumns < job_.format.chunk_columns();
         unit += 2) {
      const auto piece = [&](int index) -> Piece& {
        return tile[Codes::place_of_piece(unit, pair % cuda::kTileRowPairs, index)];
      };
      Codes codes{};
      if (!kToGpu) {
        SPRAT_UNROLL
        for (int i = 0; i < Codes::kWords; ++i) {
          codes.words[i] = shuffled<kBits>(piece(i / 4).words[i % 4]);
        }
        codes = codes.template moved<kDirection>();
      }
      SPRAT_UNROLL
      for (int i = 0; i < Codes::kWords; ++i) {
        const int side = i / Codes::kRowWords;
        const CpuRow& row = rows[side];
        const int column =
            first_column() + unit * Codes::kColumns + i % Codes::kRowWords * Codes::kWordColumns;
        if (kToGpu) {
          const uint32_t word = row.holds(column) ? row.word(column) : row.zero(column) * kEachCode;
          codes.words[i] = respelled<kBits>(word, 2 * pair + side);
        } else if (row.holds(column)) {
          row.word(column) = respelled<kBits>(codes.words[i], 2 * pair + side);
        }
      }
      if (!kToGpu) continue;
      codes = codes.template moved<kDirection>();
      SPRAT_UNROLL
      for (int i = 0; i < Codes::kWords; i += cuda::kPieceWords) {
        const auto word = [&](int at) { return shuffled<kBits>(codes.words[i + at]); };
        piece(i / cuda::kPieceWords) = {word(0), word(1), word(2), word(3)};
      }
    }
  }

  SPRAT_INLINE void factors(int row) const {
    const cuda::TileLayout& tile = job_.tile;
    const CpuRow source = cpu_row(row);
    const cuda::ScaleType scale_type =
        tile.scale_bytes == 4 ? cuda::ScaleType::F32 : job_.format.narrow_scale_type();
    std::byte* stored = share() + cuda::kPanelTiles * job_.format.code_bytes() +
                        row / cuda::kTileRows * tile.factor_bytes;
    for (int run = 0; run << tile.run_shift < job_.format.chunk_columns(); ++run) {
      const int column = first_column() + (run << tile.run_shift);
      const int place =
          tile.factor_index(job_.format, row % cuda::kTileRows, run << tile.run_shift);
      std::byte* scale = stored + place * tile.scale_bytes;
      auto* zero = reinterpret_cast<uint8_t*>(stored) + tile.zeros_offset + place;
      if (kToGpu) {
        if (tile.scale_bytes != 0 && tile.stores_factors_of(row % cuda::kTileRows))
          cuda::store_scale(source.scale(column) * normalizer(row), scale_type, scale);
        if (tile.has_zeros()) *zero = source.zero(column);
      } else if (source.starts_run(column)) {
        if (tile.scale_bytes != 0)
          source.set_scale(column, cuda::load_scale(scale, scale_type) * normalizer(row));
        if (tile.has_zeros()) source.set_zero(column, *zero);
      }
    }
  }

  SPRAT_INLINE void row_terms(int row) const {
    const CpuRow source = cpu_row(row);
    cuda::RowTerms& terms = reinterpret_cast<cuda::RowTerms*>(
        image_ + job_.row_terms_offset)[(panel_ * cuda::kPanelRows + row) / 2];
    if (kToGpu) {
      terms.scale[row % 2] = source.row_scale() * normalizer(row, true);
      terms.bias[row % 2] = source.bias() == nullptr ? 0 : *source.bias();
    } else {
      source.row_scale() = terms.scale[row % 2] * normalizer(row, true);
      if (source.bias() != nullptr) *source.bias() = terms.bias[row % 2];
    }
  }

  SPRAT_INLINE void input_sections(int thread) const {
    const int rows = job_.panels * cuda::kPanelRows;
    const auto* from = reinterpret_cast<const uint32_t*>(outline_ + rows);
    auto* to = reinterpret_cast<uint32_t*>(image_ + job_.inputs_offset);
    for (int i = panel_ * cuda::kPanelRows + thread; i < job_.inputs_bytes / 4; i += rows)
      to[i] = from[i];
  }

  const Conversion& job_;
  std::byte* slot_;
  std::byte* image_;
  const std::byte* outline_;
  int panel_;
  int chunk_;
};

}  // namespace sprat::hybrid

#undef SPRAT_UNROLL
