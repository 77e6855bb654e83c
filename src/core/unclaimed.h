#pragma once

#include <atomic>
#include <cstdint>

#include "sprat/tensor.h"

namespace sprat {

/// Indices below 2^32 that threads claim from both ends, without a lock. A claim sees what was
/// written before `reset`. It is trivial to construct, so that a large array of them costs nothing,
/// and must be `reset` before any other use.
class Unclaimed {
 public:
  void reset(Range range) { word().store(pack(range), std::memory_order_release); }
  Range peek() const { return unpack(word().load()); }

  /// Takes the first `amount(rest)` indices, which must be 1 to all of them; or nothing if there
  /// are none.
  template <class Amount>
  Range claim_front(Amount amount) {
    return claim([&](Range& rest) {
      const int64_t begin = rest.begin;
      rest.begin += amount(rest);
      return Range{begin, rest.begin};
    });
  }

  template <class Amount>
  Range claim_back(Amount amount) {
    return claim([&](Range& rest) {
      const int64_t end = rest.end;
      rest.end -= amount(rest);
      return Range{rest.end, end};
    });
  }

 private:
  static uint64_t pack(Range range) { return static_cast<uint64_t>(range.end) << 32 | range.begin; }
  static Range unpack(uint64_t word) {
    return {static_cast<uint32_t>(word), static_cast<uint32_t>(word >> 32)};
  }
  std::atomic_ref<uint64_t> word() const { return std::atomic_ref(word_); }

  template <class Cut>
  Range claim(Cut cut) {
    for (uint64_t seen = word().load(std::memory_order_relaxed);;) {
      Range rest = unpack(seen);
      if (rest.size() == 0) return {};
      const Range taken = cut(rest);
      if (word().compare_exchange_weak(seen, pack(rest), std::memory_order_acquire,
                                       std::memory_order_relaxed)) {
        return taken;
      }
    }
  }

  mutable uint64_t word_;
};

}  // namespace sprat
