// tests/python/test_kv_cache.py compares every value with torch, on each device.

#include "sprat/kv_cache.h"

#include <gmock/gmock.h>

#include <vector>

#include "core/expect_error.h"

namespace sprat {
namespace {

TEST(KvCache, AppendsATokenAndLoadsTheWholeCache) {
  const std::vector<float> token{1, 1000, 34, -38};  // Two heads of two elements.
  const std::vector<float> scales{0.5, 2};
  std::vector<uint8_t> bytes(8);
  store_kv({token.data(), DType::F32, 1, 2, 1, 2}, {scales.data(), 2},
           {.data = &bytes[2],
            .dtype = DType::E4M3,
            .batch = 1,
            .heads = 2,
            .tokens = 1,
            .head_size = 2,
            .head_stride = 4});
  EXPECT_THAT(bytes, ::testing::ElementsAre(0, 0, 0x40, 0x7E, 0, 0, 0x58, 0xDA));

  std::vector<float> states(8);
  load_kv({bytes.data(), DType::E4M3, 1, 2, 2, 2}, {scales.data(), 2},
          {states.data(), DType::F32, 1, 2, 2, 2});
  EXPECT_THAT(states, ::testing::ElementsAre(0, 0, 1, 224, 0, 0, 32, -40));
}

TEST(KvCache, RefusesBadViews) {
  const std::vector<float> ones(4, 1);
  std::vector<uint8_t> bytes(4);
  const KvView cache{bytes.data(), DType::U8, 1, 1, 2, 2};
  const auto store_changed = [&](auto change) {
    ConstKvView states{ones.data(), DType::F32, 1, 1, 2, 2};
    change(states);
    store_kv(states, {ones.data()}, cache);
  };
  EXPECT_ERROR(store_changed([](auto& view) { view.data = nullptr; }), "the input is null");
  EXPECT_ERROR(store_changed([&](auto& view) { view.data = &bytes[1]; }), "not aligned");
  EXPECT_ERROR(store_changed([](auto& view) { view.token_stride = -2; }), "needed 0 or more");
  EXPECT_ERROR(store_changed([](auto& view) { view.device = Device::cuda(); }), "one device");
  EXPECT_ERROR(store_kv({ones.data(), DType::F32, 1, 1, 2, 2}, {}, cache), "found 0 scales");
}

}  // namespace
}  // namespace sprat
