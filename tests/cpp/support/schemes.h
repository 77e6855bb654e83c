#pragma once

#include <vector>

#include "sprat/activations.h"
#include "sprat/scheme.h"
#include "support/dice.h"

namespace sprat::test {

/// The schemes that published checkpoints use.
namespace schemes {

using Type = InputFormat::Type;
using Scaling = InputFormat::Scaling;

inline constexpr InputFormat kStaticFp8{
    .type = Type::E4M3, .scaling = Scaling::Static, .scale = 0.02F};

inline constexpr Scheme kInt4{.code = Code::Int4, .group_size = 128, .scale_type = DType::F16};
inline constexpr Scheme kInt4G32{.code = Code::Int4, .group_size = 32, .scale_type = DType::BF16};
inline constexpr Scheme kAwq{
    .code = Code::Int4, .group_size = 128, .scale_type = DType::F16, .zero_points = true};
inline constexpr Scheme kActOrder{
    .code = Code::Int4, .group_size = 128, .scale_type = DType::F16, .act_order = true};
inline constexpr Scheme kInt8{.code = Code::Int8, .group_size = 128, .scale_type = DType::F16};
inline constexpr Scheme kW8a8{.code = Code::Int8, .input = {.type = Type::Int8}};
inline constexpr Scheme kFp8{.code = Code::E4M3, .input = {.type = Type::E4M3}};
inline constexpr Scheme kFp8Tensor{.code = Code::E4M3, .block_rows = 0, .input = kStaticFp8};
inline constexpr Scheme kFp8Block{
    .code = Code::E4M3,
    .group_size = 128,
    .block_rows = 128,
    .input = {.type = Type::E4M3, .scaling = Scaling::PerGroup, .group_size = 128}};
inline constexpr Scheme kMxfp8{.code = Code::E4M3,
                               .group_size = 32,
                               .scale_type = DType::E8M0,
                               .input = {.type = Type::E4M3,
                                         .scaling = Scaling::PerGroup,
                                         .scale_type = InputFormat::ScaleType::PowerOfTwo,
                                         .group_size = 32}};
inline constexpr Scheme kW4afp8{
    .code = Code::Int4, .group_size = 128, .scale_type = DType::BF16, .input = kStaticFp8};
inline constexpr Scheme kNvfp4{.code = Code::E2M1,
                               .group_size = 16,
                               .scale_type = DType::E4M3,
                               .input = {.type = Type::E2M1,
                                         .scaling = Scaling::PerGroup,
                                         .scale_type = InputFormat::ScaleType::E4M3,
                                         .group_size = 16,
                                         .scale = 0.003F}};
inline constexpr Scheme kMxfp4{.code = Code::E2M1, .group_size = 32, .scale_type = DType::E8M0};
inline constexpr Scheme kBf16{.code = Code::BF16};
inline constexpr Scheme kFp16{.code = Code::F16};
inline constexpr Scheme kFp32{.code = Code::F32};

inline constexpr Scheme kAll[] = {kInt4,  kInt4G32,   kAwq,      kActOrder, kInt8,   kW8a8,
                                  kFp8,   kFp8Tensor, kFp8Block, kMxfp8,    kW4afp8, kNvfp4,
                                  kMxfp4, kBf16,      kFp16,     kFp32};

}  // namespace schemes

/// Any rounding that a checkpoint can declare, with static scales that suit inputs of about 1.
inline InputFormat any_input_format(Dice& dice) {
  using enum InputFormat::Type;
  using enum InputFormat::Scaling;
  using ScaleType = InputFormat::ScaleType;
  InputFormat format{.type = dice.pick({Int8, Int8, E4M3, E2M1}),
                     .scaling = dice.pick({Static, PerToken, PerGroup})};
  format.asymmetric = format.type == Int8 && dice.roll(0, 2) == 0;
  if (format.scaling == Static) {
    format.scale = dice.uniform(1, 2) * (format.type == E2M1 ? 0.4F : 0.02F);
    if (format.asymmetric) format.zero_point = static_cast<int32_t>(dice.roll(-20, 20));
    return format;
  }
  if (format.scaling == PerGroup) format.group_size = dice.pick({16, 24, 32, 48, 128, 512});
  if (format.asymmetric) return format;
  format.scale_type =
      dice.pick({ScaleType::F32, ScaleType::F32, ScaleType::PowerOfTwo, ScaleType::E4M3});
  if (format.scale_type == ScaleType::E4M3) format.scale = dice.uniform(0.002F, 0.004F);
  if (dice.roll(0, 3) == 0) format.max_magnitude = 2;
  return format;
}

/// Any combination that `Weight` accepts, published or not.
inline Scheme any_scheme(Dice& dice) {
  using enum Code;
  Scheme scheme{.code = dice.pick({Int2, Int3, Int4, Int4, Int4, Int8, Int8, E2M1, E2M1, E4M3, E4M3,
                                   BF16, F16, F32})};
  if (dice.flip()) scheme.input = any_input_format(dice);
  if (is_plain(scheme.code)) return scheme;
  scheme.group_size = dice.pick({0, 0, 7, 16, 32, 48, 64, 128, 128, 256});
  scheme.block_rows = dice.pick({0, 1, 1, 1, 5, 128});
  scheme.scale_type = dice.pick({DType::F32, DType::F16, DType::BF16, DType::E4M3, DType::E8M0});
  scheme.zero_points = is_integer(scheme.code) && dice.flip();
  scheme.act_order = dice.roll(0, 3) == 0;
  return scheme;
}

inline Activations any_mode(Dice& dice) {
  using enum Activations;
  return dice.pick({Auto, Wide, Declared, Declared, Int8});
}

inline DType any_activation_type(Dice& dice) {
  return dice.pick({DType::F32, DType::F16, DType::BF16});
}

}  // namespace sprat::test
