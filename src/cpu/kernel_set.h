#pragma once

// The boundary between baseline code and code compiled for one instruction set. Only plain data
// and function pointers cross it: the linker could take an inline function from either side.

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "cpu/layout.h"
#include "sprat/activation.h"

namespace sprat::cpu {

/// The type in which weights and inputs meet. A 32-bit lane holds 4, 2, 2 or 1 of them.
enum class Operand : uint8_t { Int8, Int16, BF16, F32 };

inline constexpr int kOperandCount = static_cast<int>(Operand::F32) + 1;
inline constexpr int kCodeCount = static_cast<int>(Code::F32) + 1;
inline constexpr int kCacheLine = 64;
/// How far ahead of its reads a kernel prefetches: enough to cover the latency of memory.
inline constexpr int kPrefetchDistance = 8192;
/// The most tokens in a tile as wide as a panel, and in one of any width.
inline constexpr int kMostTileTokens = 6;
inline constexpr int kMostNarrowTileTokens = 8;
/// A matrix unit takes half of a panel at a time, and tokens in sixteens.
inline constexpr int kMatrixPanelRows = kPanelRows / 2;
inline constexpr int kMatrixTokens = 16;

SPRAT_INLINE constexpr int operand_bytes(Operand operand) {
  if (operand == Operand::Int8) return 1;
  return operand == Operand::F32 ? 4 : 2;
}

/// `std::min`, which kernels may not call.
template <class T>
SPRAT_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

/// Takes an integer because the address may lie past the end of anything.
SPRAT_INLINE void prefetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
  asm volatile("" ::);  // g++ drops the calls of a function that does nothing but prefetch.
}

/// Prefetches a stream of weights into the second-level cache, a little at a time.
struct ReadAhead {
  uintptr_t next = 0;
  uintptr_t end = UINTPTR_MAX;  ///< From here the stream goes on at `sequel`.
  uintptr_t sequel = 0;
  int owed = 0;  ///< Bytes.

  SPRAT_INLINE void advance(int bytes) {
    if (next >= end) *this = {.next = sequel + (next - end), .owed = owed};
    for (owed += bytes; owed > 0; owed -= kCacheLine, next += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);  // NOLINT(*-no-int-to-ptr)
    }
  }
};

/// A chunk is the part of a panel that stays in the first-level cache while tokens pass over it.
SPRAT_INLINE constexpr int chunk_columns(Operand operand) {
  return operand == Operand::Int8 ? 2 * kLongestRun : kLongestRun;
}

/// A span is the columns whose products are summed in registers before any scale is applied. It
/// lies in one run, and its inputs share a scale. One that covers several chunks has its terms in
/// the last.
struct SpanTerms {
  float scale;
  /// Minus the sum of the input codes, times the weights' zero point unless headers hold it, as a
  /// lane of integer sums starts from it. Those wrap, so they are unsigned.
  uint32_t offset;
};

/// A record is one token's prepared input for one chunk: its operands, then its `SpanTerms`.
SPRAT_INLINE constexpr int terms_offset(Operand operand) {
  return chunk_columns(operand) * operand_bytes(operand);
}
SPRAT_INLINE constexpr int record_bytes(Operand operand) {
  return terms_offset(operand) + chunk_columns(operand) / kShortestRun * int{sizeof(SpanTerms)};
}

/// How inputs become operands.
enum class Encoding : uint8_t {
  Float,  ///< Converted.
  Wide,   ///< 16-bit fixed point, with a second record where outliers would spoil that.
  Int8,   ///< Rounded to 8 bits under a scale per block.
  Codes,  ///< They already are the declared codes, and come with their scales.
};

/// What `Multiplier::encode` needs to know of a layer.
struct InputPlan {
  Encoding encoding = Encoding::Float;
  int span = 0;
  int block = 0;            ///< Columns of a chunk that share a scale.
  int group_size = 0;       ///< Columns per given scale, for `Codes`.
  uint32_t zero = 0;        ///< The factor in `SpanTerms::offset`.
  bool interleave = false;  ///< Order each four columns 0, 2, 1, 3, as bytes widened in place are.
  int64_t columns = 0;      ///< Packed.
  const int32_t* source_columns = nullptr;  ///< Null in natural order.
};

/// Where some tokens' prepared inputs lie. Each array is [chunks, `tokens`].
struct Records {
  std::byte* values = nullptr;
  std::byte* residuals = nullptr;  ///< What `values` rounded away; written only where flagged.
  uint8_t* has_residual = nullptr;
  int64_t tokens = 0;
};

/// Some columns of one panel, as stored or expanded to operands.
struct Chunk {
  HeaderFormat format;
  const std::byte* header = nullptr;  ///< Of the first run, always as stored.
  const std::byte* words = nullptr;
  int columns = 0;
  int span = 0;
  int run_length = 0;
  int header_stride = 0;
  int words_gap = 0;      ///< Bytes between one run's words and the next's.
  int prefetch_step = 0;  ///< Bytes to prefetch for each slice of words read.
};

/// Adds a chunk's product with adjacent records to `sums` [tokens, `kPanelRows`], and prefetches
/// from the address `ahead`.
using TileKernel = void (*)(const Chunk& chunk, const std::byte* records, float* sums,
                            uintptr_t ahead);

struct TileKernels {
  int most_tokens = 0;
  TileKernel for_tokens[kMostNarrowTileTokens + 1] = {};
};

/// Decodes weights once, for many tokens: a panel's rows for tiles, and `kMatrixPanelRows` from
/// `first_row` for a matrix unit. It writes their operands as words, with no gaps between runs, and
/// advances `ahead` by `chunk.prefetch_step` for each slice that it reads for a matrix unit.
using Expander = void (*)(const Chunk& chunk, int first_row, std::byte* operands, ReadAhead& ahead);

/// A whole panel times a block of tokens.
struct PanelProduct {
  Chunk weights;  ///< As stored.
  int column_bytes = 0;
  int header_bytes = 0;
  Expander expand = nullptr;  ///< Null where the codes already are operands.
  bool expand_scales = false;
  const std::byte* records = nullptr;
  int64_t chunk_stride = 0;  ///< Bytes from a token's record to its next.
  bool has_terms = true;     ///< Otherwise the records' scales are 1, and need not be fetched.
  int tokens = 0;
  ReadAhead ahead;  ///< Starts at the panel.
};

/// What a multiplier spends on one panel, in cycles of a core with two 512-bit multipliers. Only
/// the costs of one path are ever compared.
struct Cost {
  float decode = 0;   ///< For each column.
  float product = 0;  ///< For each column and token.
  float span = 0;     ///< For each span and token.
};

/// Whether `Multiplier::expand` applies the weights' scales, so that runs no longer end spans.
enum class Prescaling : uint8_t {
  None,
  Exact,    ///< Only for scales whose products with the codes fit a bf16.
  Rounded,  ///< The products are rounded to bf16.
};

/// One way to multiply by one type of code. `encode` is null where a path lacks it.
struct Multiplier {
  Operand operand = Operand::F32;
  /// Writes token `token` of `records`. `row` is zero at index -1 and up to the packed width.
  void (*encode)(const InputPlan& plan, const float* row, const float* group_scales,
                 const Records& records, int64_t token) = nullptr;
  TileKernels stored;         ///< Decode in registers. There are none with prescaling.
  Expander expand = nullptr;  ///< Null where it never pays.
  TileKernels expanded;
  int expand_from = 0;  ///< From how many tokens `expand` and `expanded` are faster than `stored`.
  /// Adds to `sums` [tokens, `kPanelRows`] on a matrix unit. It takes the place of tile kernels.
  void (*matrix)(const PanelProduct& product, float* sums) = nullptr;
  Prescaling prescaling = Prescaling::None;
  bool scales_chunks = false;  ///< All inputs of a chunk must share their scale.
  int longest_span = 0;
  int byte_columns = 0;     ///< How many weights of 1 an int8 sum can take, times inputs of 128.
  int largest_operand = 0;  ///< Of int8 weights, whose smallest is 0.
  uint32_t zero = 0;        ///< The operand of a weight of 0, without zero points.
  float factor = 1;         ///< A code's value over its operand's.
  Cost cost;
};

/// The multipliers that a path may have beside its plain one for each operand type.
enum class Variant : uint8_t {
  ShortInt8,  ///< Tiles for short spans.
  ShortInt16,
  MatrixBytes,      ///< A matrix unit, on codes as bytes,
  MatrixCodes,      ///< on codes as bf16,
  MatrixPrescaled,  ///< or on whole weights as bf16.
};
inline constexpr int kVariantCount = static_cast<int>(Variant::MatrixPrescaled) + 1;

/// A token's way through one expert. One of its weights is 1.
struct Route {
  int32_t token;
  float input_weight;
  float output_weight;
};

/// Some tokens' outputs for one panel.
struct OutputTile {
  std::byte* data = nullptr;
  DType dtype = DType::F32;
  int64_t row_bytes = 0;  ///< From one token to the next.
  int tokens = 0;
  int columns = 0;
  /// If not null, each output is weighted, and added to its route's token: a whole fp32 row.
  const Route* routes = nullptr;
};

/// Everything that depends on the instruction set.
struct KernelSet {
  const char* name = nullptr;
  Multiplier multipliers[kCodeCount][kOperandCount] = {};
  Multiplier variants[kCodeCount][kVariantCount] = {};

  /// Widens a token to fp32 and multiplies it by `factor`, then by `factors` unless that is null.
  void (*load_row)(const void* input, DType dtype, float factor, const float* factors,
                   int64_t columns, float* row) = nullptr;
  /// Rounds a row as declared. With `group_scales`, it leaves codes and writes their scales there.
  void (*round_row)(const InputFormat& format, int64_t columns, float* row,
                    float* group_scales) = nullptr;
  /// Writes sums * factor * row_scales + bias; `bias` may be null.
  void (*store)(const float* sums, float factor, const float* row_scales, const float* bias,
                const OutputTile& out) = nullptr;

  /// Replaces each of `ups` by its activation. An ungated one does not read `gates`.
  void (*activate_row)(const Activation& activation, const float* gates, int64_t columns,
                       float* ups) = nullptr;

  /// Reads whole cache lines as fast as it can.
  void (*read_memory)(const std::byte* memory, size_t bytes) = nullptr;
  /// Repeat the fastest products on registers, and return the number of operations done.
  int64_t (*spin_integers)(int64_t rounds) = nullptr;
  int64_t (*spin_floats)(int64_t rounds) = nullptr;
};

// One for each file in isa/. Call one only if the CPU has its instructions.
void add_scalar_kernels(KernelSet& set);
void add_neon_kernels(KernelSet& set);
void add_neon_dot_kernels(KernelSet& set);
void add_neon_i8mm_kernels(KernelSet& set);
void add_avx2_kernels(KernelSet& set);
void add_avx_vnni_kernels(KernelSet& set);
void add_avx512_kernels(KernelSet& set);
void add_avx512_bf16_kernels(KernelSet& set);
void add_amx_kernels(KernelSet& set);

}  // namespace sprat::cpu
