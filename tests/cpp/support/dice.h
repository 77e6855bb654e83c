#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <random>
#include <vector>

#include "sprat/tensor.h"

namespace sprat::test {

/// A seeded source of random values.
class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}

  /// In [lowest, highest].
  int64_t roll(int64_t lowest, int64_t highest) {
    return lowest + static_cast<int64_t>(engine_() % (highest - lowest + 1));
  }
  bool flip() { return roll(0, 1) == 1; }
  float uniform(float lowest, float highest) {
    return lowest + (highest - lowest) * static_cast<float>(engine_() >> 40) * 0x1p-24F;
  }
  /// A bell curve with a deviation of 1: the sum of the four quarters of one draw.
  float normal() {
    const uint64_t bits = engine_();
    const uint64_t sum =
        (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    return (static_cast<float>(sum) - 2 * 65535.0F) / 37837;
  }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return std::data(choices)[roll(0, std::ssize(choices) - 1)];
  }
  /// A non-empty range inside [0, extent).
  Range range(int64_t extent) {
    const int64_t begin = roll(0, extent - 1);
    return {begin, roll(begin + 1, extent)};
  }
  template <class T>
  void shuffle(std::vector<T>& values) {
    std::ranges::shuffle(values, engine_);
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace sprat::test
