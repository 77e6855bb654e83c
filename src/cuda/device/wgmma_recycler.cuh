#pragma once

#include "cuda/device/wgmma_block.cuh"

namespace sprat::cuda {

/// The producer's account of the ring: it takes slots back, oldest first, as their room is needed,
/// and stores those that hold outputs. All four of the producer's warps make the same calls.
template <class Block>
class WgmmaRecycler {
 public:
  SPRAT_DEVICE WgmmaRecycler(Block block, Ring& ring, int warp)
      : block_(block), product_(block.product), ring_(ring), warp_(warp), limit_(ring.bytes()) {}

  /// Takes the next slot, once those that it overlaps are free.
  SPRAT_DEVICE Ring::Slot claim(int bytes) {
    if (ring_.wraps(bytes)) lap_ += ring_.bytes();
    const Ring::Slot slot = ring_.take(bytes);
    const unsigned start = lap_ + slot.offset;
    ring_.start(warp_, slot.number) = start;
#pragma unroll 1
    while (static_cast<int>(start + bytes - limit_) > 0 ||
           slot.number - oldest_ == WgmmaSchedule::kMostSlots) {
      limit_ = uniform(ring_.start(warp_, oldest_ + 1)) + ring_.bytes();
      retire_oldest();
    }
    return slot;
  }

  /// The slot's label must say where the outputs go.
  SPRAT_DEVICE Ring::Slot claim_for_outputs(int bytes) {
    const Ring::Slot slot = claim(bytes);
    outputs_ |= 1U << slot.number % Ring::kSlots;
    return slot;
  }

  SPRAT_DEVICE void retire_before(Ring::Slot slot) {
#pragma unroll 1
    while (oldest_ != slot.number) retire_oldest();
  }

 private:
  static constexpr int kThreads = WgmmaSchedule::kGroupThreads;

  static SPRAT_DEVICE int thread() { return static_cast<int>(threadIdx.x % kThreads); }

  SPRAT_DEVICE void retire_oldest() {
    ring_.wait_until_emptied(oldest_);
    if (const unsigned bit = 1U << oldest_ % Ring::kSlots; (outputs_ & bit) != 0) {
      outputs_ ^= bit;
      store(ring_.label(oldest_));
      sync_threads<1, kThreads>();  // No warp refills what another still reads.
    }
    ++oldest_;
  }

  /// Copies an output slot to global memory, in whole lines.
  SPRAT_DEVICE void store(Ring::Label label) const {
    constexpr int kBatch = 4;
    constexpr int kPieces = 2 * Block::kRows / kPieceBytes;
    const OutputLayout layout = block_.output_layout();
    const Outputs& outputs = product_.outputs;
    const int halving = product_.activates ? 1 : 0;
    const int step = kThreads / kPieces << halving;
    const int token = (thread() << halving) / kPieces;
    const int column = (thread() & ((kPieces >> halving) - 1)) * kPieceBytes;
    const int first_byte = label.row_block * layout.token_bytes + column;
    const int tokens = first_byte < 2 * product_.weights.rows >> halving ? label.tokens - token : 0;
    const std::byte* from =
        ring_.at(label.offset + layout.terms_bytes + token * layout.pitch + column);
    std::byte* to = outputs.data + (label.first_token + token) * outputs.stride_bytes + first_byte;
    const int last = (uniform(label.tokens) - 1) & -step;
    const int64_t to_step = step * outputs.stride_bytes;
#pragma unroll 1
    for (int done = 0; done <= last; done += kBatch * step) {
      uint4 pieces[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        pieces[i] =
            *reinterpret_cast<const uint4*>(from + min(done + i * step, last) * layout.pitch);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i, to += to_step)
        store_if(done + i * step < tokens, to, pieces[i]);
    }
  }

  Block block_;
  const Product& product_;
  Ring& ring_;
  int warp_;
  // Positions count the bytes of earlier laps too, modulo 2^32.
  unsigned limit_;  ///< A lap past the start of the oldest slot.
  unsigned lap_ = 0;
  unsigned oldest_ = 0;   ///< The first slot that may still be in use.
  unsigned outputs_ = 0;  ///< A bit for each slot that has to be stored.
};

}  // namespace sprat::cuda
