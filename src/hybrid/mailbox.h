#pragma once

// The host memory in which a GPU and the CPU pass one call back and forth, with no help from the
// thread that made the call.
//
// A kernel writes the call's letter and then the request word. The CPU sees the request's number
// change, writes its answer into the letter, and then copies that number to `answered`, for which a
// second kernel has been waiting.

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "sprat/moe.h"

namespace sprat::hybrid {

/// One word, so that it crosses the bus whole.
struct alignas(8) Request {
  uint32_t number = 0;
  uint16_t tokens = 0;
  uint8_t top_k : 7 = 0;
  bool may_defer : 1 = false;  ///< The call is short, and so this is its only request.
  DType dtype = DType::BF16;
};
static_assert(sizeof(Request) == sizeof(uint64_t));

/// What the GPU found wrong. Until the host clears it, every call gives NaN at once.
enum class Fault : uint32_t { None, Timeout, Overlap };

/// The two sides write different pairs of cache lines.
struct Mailbox {
  alignas(128) uint64_t request = 0;
  /// The waiting kernel reads these two as one word.
  alignas(128) uint32_t answered = 0;
  Fault fault = Fault::None;
};

/// Where a call's parts lie, in bytes from the mailbox. Answers have the second half of its memory
/// to themselves, so that a late one cannot spoil the request that follows it.
struct Letter {
  static constexpr int64_t kMostTokens = UINT16_MAX;
  /// Rows are padded to whole 16-byte pieces of any type.
  static constexpr int64_t kRowAlignment = 8;
  static constexpr int64_t kGap = alignof(Mailbox);

  /// `capacity` is the size of the mailbox's memory.
  constexpr Letter(int64_t capacity, int64_t tokens, int64_t top_k, int64_t hidden, DType dtype)
      // Part of a sum can overflow fp16 where the whole does not.
      : answer_type(dtype == DType::BF16 ? DType::BF16 : DType::F32),
        row_stride(round_up(hidden, kRowAlignment)),
        weights(ids + tokens * top_k * 4),
        inputs(round_up(weights + tokens * top_k * 4, kGap)),
        answers(capacity / 2 / kGap * kGap),
        end(answers + tokens * row_stride * size_of(answer_type)) {}

  /// The most tokens that a letter holds. Inputs are never wider than answers.
  static constexpr int64_t tokens_within(int64_t capacity, int64_t top_k, int64_t hidden,
                                         DType dtype) {
    const Letter one(capacity, 1, top_k, hidden, dtype);
    const int64_t tokens = (one.answers - one.ids - kGap) / (8 * top_k + one.end - one.answers);
    return tokens < kMostTokens ? tokens : kMostTokens;
  }

  /// Enough for `tokens_within` to give that many, in any call.
  static constexpr int64_t capacity_for(int64_t tokens, int64_t hidden) {
    const Letter full(0, tokens, kMostRoutes, hidden, DType::F32);
    return 2 * (full.inputs + full.end + 2 * kGap);
  }

  DType answer_type;
  int64_t row_stride;             ///< Of inputs and answers, in elements.
  int64_t ids = sizeof(Mailbox);  ///< int32, counting the CPU's experts; negative for others.
  int64_t weights;                ///< fp32.
  int64_t inputs;
  int64_t answers;
  int64_t end;
};

}  // namespace sprat::hybrid
