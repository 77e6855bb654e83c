#pragma once

// The parts that weights are made of in most dialects. Each function takes tensors from a module,
// checks them against the draft and adds them to it.

#include <functional>
#include <string_view>
#include <vector>

#include "checkpoint/module.h"
#include "sprat/weight.h"

namespace sprat::checkpoint {

/// A weight as far as types and shapes describe it. Opening a checkpoint stops there; the steps
/// that read values run when the weight is asked for. Until then the scheme's `zero_points` and
/// `act_order` say what the config declares.
struct Draft : StoredWeight {
  Draft(Code code, int64_t row_count, int64_t column_count);

  /// Groups in a row.
  int64_t groups() const;
  /// Runs the deferred steps.
  StoredWeight finish() &&;

  std::vector<std::function<void(StoredWeight&)>> deferred;
  bool scales_inputs = false;  ///< One of those steps fills `input_scales`.
};

/// Rows and columns that share a scale; 0 is all of them.
struct Block {
  int64_t rows = 1;
  int64_t columns = 0;
};

/// Bytes are read as E8M0.
inline constexpr DType kScaleTypes[] = {DType::F32, DType::F16, DType::BF16, DType::E8M0,
                                        DType::U8};
inline constexpr DType kE8m0Scales[] = {DType::E8M0, DType::U8};
inline constexpr DType kE4m3Scales[] = {DType::E4M3};

/// Whether a stored global scale multiplies or divides.
enum class Applied : uint8_t { Multiplying, Dividing };

/// A matrix whose rows are bit streams of `code`. In an I8 tensor, integers are two's complement.
Draft take_codes(Module& module, std::string_view suffix, DType dtype, Code code);

/// An unquantized `weight`.
Draft take_plain(Module& module);

/// A matrix with a scale for each block. Blocks at the edges may be partial.
void take_block_scales(Module& module, Draft& draft, std::string_view suffix, Block block,
                       Types types = kScaleTypes);

/// One scale, one for each row, or one for each part of a fused `qkv_proj` or `gate_up_proj`.
void take_row_scales(Module& module, Draft& draft, std::string_view suffix);

/// A matrix [groups, rows]. A `group_size` of 0 is a whole row.
void take_group_major_scales(Module& module, Draft& draft, std::string_view suffix,
                             int64_t group_size);

/// The group of each column, if it is stored. It must be where the config declares `act_order`.
void take_group_index(Module& module, Draft& draft, std::string_view suffix, bool act_order);

/// A second scale, above the block scales.
void take_global_scale(Module& module, Draft& draft, std::string_view suffix, Applied applied);

/// Declares inputs with one stored scale.
void take_static_input(Module& module, Draft& draft, std::string_view suffix,
                       InputFormat::Type type);

/// Declares E2M1 inputs with an E4M3 scale for each `group_size`, under a stored global scale.
void take_nvfp4_input(Module& module, Draft& draft, std::string_view suffix, int64_t group_size,
                      Applied applied);

constexpr InputFormat per_token(InputFormat::Type type) { return {.type = type}; }

constexpr InputFormat per_group(InputFormat::Type type, int64_t group_size, bool power_of_two) {
  using ScaleType = InputFormat::ScaleType;
  return {.type = type,
          .scaling = InputFormat::Scaling::PerGroup,
          .scale_type = power_of_two ? ScaleType::PowerOfTwo : ScaleType::F32,
          .group_size = static_cast<int32_t>(group_size)};
}

/// The values of a tensor, which must all be finite.
std::vector<float> finite_values(const Tensor& tensor);
/// The same, and above 0.
std::vector<float> positive_values(const Tensor& tensor);

}  // namespace sprat::checkpoint
