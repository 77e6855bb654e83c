#include "core/small_floats.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "core/convert.h"
#include "core/expect_error.h"

namespace sprat::core_test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// A narrow type as its standard defines it, in arithmetic and with no bit tricks.
struct FloatType {
  int exponent_bits;
  int mantissa_bits;
  uint32_t largest_code;

  uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
  double magnitude(uint32_t code) const {
    const int steps = 1 << mantissa_bits;
    const int exponent = static_cast<int>(code) / steps;
    const double fraction = static_cast<double>(code % steps) / steps;
    const int bias = (1 << (exponent_bits - 1)) - 1;
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }
};

/// Checks every finite code, and both sides of every point at which rounding changes its answer.
template <class Decode, class Encode>
void check_finite_codes(FloatType type, bool saturates, Decode decode, Encode encode) {
  for (uint32_t code = 0; code <= type.largest_code; ++code) {
    const uint32_t next = saturates ? std::min(code + 1, type.largest_code) : code + 1;
    const auto exact = static_cast<float>(type.magnitude(code));
    const auto tie = static_cast<float>((type.magnitude(code) + type.magnitude(code + 1)) / 2);
    for (const auto& [sign_bit, sign] : {std::pair{0U, 1.0F}, {type.sign(), -1.0F}}) {
      ASSERT_EQ(bits_as<uint32_t>(decode(code | sign_bit)), bits_as<uint32_t>(sign * exact));
      ASSERT_EQ(encode(sign * exact), code | sign_bit);
      ASSERT_EQ(encode(sign * std::nextafter(exact, kInfinity)), code | sign_bit);
      ASSERT_EQ(encode(sign * std::nextafter(tie, 0.0F)), code | sign_bit);
      ASSERT_EQ(encode(sign * tie), (code % 2 == 0 ? code : next) | sign_bit);
      ASSERT_EQ(encode(sign * std::nextafter(tie, kInfinity)), next | sign_bit);
    }
  }
}

TEST(SmallFloats, Bf16) {
  check_finite_codes({8, 7, 0x7F7F}, false, bf16_to_float, float_to_bf16);
  EXPECT_EQ(float_to_bf16(-kInfinity), 0xFF80);
  for (const uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(bf16_to_float(float_to_bf16(bits_as<float>(nan)))));
  }
}

TEST(SmallFloats, F16) {
  check_finite_codes({5, 10, 0x7BFF}, false, f16_to_float, float_to_f16);
  EXPECT_EQ(float_to_f16(1e30F), 0x7C00);
  EXPECT_EQ(float_to_f16(-kInfinity), 0xFC00);
  EXPECT_EQ(f16_to_float(0xFC00), -kInfinity);
  EXPECT_GT(float_to_f16(kNan), 0x7C00);
  for (uint16_t nan = 0x7C01; nan < 0x8000; ++nan) ASSERT_TRUE(std::isnan(f16_to_float(nan)));
}

TEST(SmallFloats, E4m3) {
  check_finite_codes({4, 3, 0x7E}, true, e4m3_to_float, float_to_e4m3);
  EXPECT_EQ(e4m3_to_float(0x7E), 448);
  EXPECT_EQ(float_to_e4m3(1e30F), 0x7E);
  EXPECT_EQ(float_to_e4m3(-kInfinity), 0xFE);
  EXPECT_EQ(float_to_e4m3(kNan), 0x7F);
  EXPECT_TRUE(std::isnan(e4m3_to_float(0x7F)));
  EXPECT_TRUE(std::isnan(e4m3_to_float(0xFF)));
}

TEST(SmallFloats, E2m1) {
  check_finite_codes({2, 1, 7}, true, e2m1_to_float, float_to_e2m1);
  uint8_t code = 0;
  for (const double value : {0., .5, 1., 1.5, 2., 3., 4., 6.})
    EXPECT_EQ(e2m1_to_float(code++), value);
  EXPECT_EQ(float_to_e2m1(-kInfinity), 15);
}

TEST(SmallFloats, E8m0) {
  for (uint8_t code = 0; code < 255; ++code) {
    ASSERT_EQ(e8m0_to_float(code), std::ldexp(1.0, code - 127));
    ASSERT_EQ(float_to_e8m0(e8m0_to_float(code)), code);
  }
  EXPECT_TRUE(std::isnan(e8m0_to_float(255)));
}

TEST(Convert, RoundTripsThroughStridedUnalignedMemory) {
  const std::vector<float> values{0.25F, 1, 2, 4, 64};
  for (const DType dtype : {DType::F32, DType::F16, DType::BF16, DType::E4M3, DType::E8M0}) {
    std::vector<std::byte> bytes(values.size() * size_of(dtype));
    from_floats(values.data(), std::ssize(values), dtype, bytes.data());
    bytes.insert(bytes.begin(), std::byte{});
    std::vector<float> every_other(3);
    to_floats(&bytes[1], dtype, 3, every_other.data(), 2);
    EXPECT_EQ(every_other, (std::vector<float>{0.25F, 2, 64})) << to_string(dtype);
  }
  EXPECT_ERROR(to_floats(nullptr, DType::I32, 0, nullptr), "int32");
}

}  // namespace
}  // namespace sprat::core_test
