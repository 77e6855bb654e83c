#include <gtest/gtest.h>

#include "core/expect_error.h"
#include "support/layers.h"
#include "support/schemes.h"
#include "support/weights.h"

namespace sprat::test {
namespace {

TEST(Pack, TakesLittleMoreThanTheStoredBytes) {
  Dice dice(1);
  for (const Scheme& scheme : schemes::kAll) {
    for (const int64_t columns : {576, 2880, 4096}) {
      if (scheme.act_order && columns % scheme.group_size != 0) continue;
      const Weight weight = random_weight(dice, scheme, 128, columns);
      EXPECT_LE(Linear(weight).nbytes(), weight.nbytes() * 105 / 100)
          << to_string(scheme) << ", " << columns << " columns";
    }
  }
}

TEST(Pack, FillsTheAllocatorsMemoryAlikeOnEveryPathAndInEveryMode) {
  Dice dice(2);
  for (const Scheme& scheme : schemes::kAll) {
    const Weight weight = random_weight(dice, scheme, 70, 200);
    const std::vector<float> bias = random_floats(dice, 70);
    const auto packed = [&](const char* path, Activations mode, int filler) {
      const IsaCap cap(path);
      std::span<uint8_t> taken;
      const Allocator allocator = [&](size_t bytes, Device device) {
        std::shared_ptr<void> memory = allocate(bytes, device);
        taken = {static_cast<uint8_t*>(memory.get()), bytes};
        std::ranges::fill(taken, filler);
        return memory;
      };
      const Linear layer(weight, {.activations = mode, .bias = bias}, {.allocator = allocator});
      EXPECT_EQ(layer.nbytes(), taken.size());
      return std::vector(taken.begin(), taken.end());
    };
    EXPECT_EQ(packed("scalar", Activations::Wide, 0), packed("amx", Activations::Int8, 1))
        << to_string(scheme);
  }
}

TEST(Pack, RefusesNullMemory) {
  Dice dice(3);
  const Allocator broken = [](size_t /*bytes*/, Device /*device*/) { return nullptr; };
  EXPECT_ERROR(Linear(random_weight(dice, schemes::kInt4, 8, 8), {}, {.allocator = broken}),
               "the allocator returned null");
}

}  // namespace
}  // namespace sprat::test
