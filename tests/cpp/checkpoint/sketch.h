#pragma once

#include <gmock/gmock.h>

#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "core/convert.h"
#include "core/expect_error.h"
#include "core/text.h"
#include "sprat/checkpoint.h"

namespace sprat {

using enum DType;
using testing::Each;
using testing::ElementsAre;
using testing::FloatEq;

/// A checkpoint made up in memory.
struct Sketch {
  /// `settings` are the members of quantization_config, and `model` any that precede it.
  explicit Sketch(std::string_view settings, std::string_view model = "")
      : config(text(R"({{{}{}"quantization_config": {{{}}}}})", model, model.empty() ? "" : ", ",
                    settings)) {}

  /// Repeats `values` to fill the tensor. An integer keeps its low bits.
  Sketch& set(const std::string& name, DType dtype, std::vector<int64_t> shape,
              const std::vector<double>& values = {1}) {
    Tensor& tensor = tensors[name] = {name, dtype, std::move(shape), nullptr, nullptr};
    const int size = size_of(dtype);
    std::vector<std::byte> bytes(tensor.nbytes());
    for (int64_t i = 0; i < tensor.elements(); ++i) {
      const double value = values[i % values.size()];
      if (is_convertible(dtype)) {
        const auto real = static_cast<float>(value);
        from_floats(&real, 1, dtype, &bytes[i * size]);
      } else {
        const auto integer = static_cast<int64_t>(value);
        std::memcpy(&bytes[i * size], &integer, size);
      }
    }
    tensor = Tensor::owning(dtype, tensor.shape, std::move(bytes));
    tensor.name = name;
    return *this;
  }

  Sketch& drop(const std::string& name) {
    EXPECT_EQ(tensors.erase(name), 1U) << name;
    return *this;
  }

  Checkpoint open() const {
    std::vector<Tensor> list;
    list.reserve(tensors.size());
    for (const auto& [name, tensor] : tensors) list.push_back(tensor);
    return {config, std::move(list), side_files};
  }

  Weight weight(std::string_view module = "m") const { return open().weight(module); }
  std::vector<float> values(std::string_view module = "m") const {
    return weight(module).dequantize();
  }
  /// Such as "fp8-block, e4m3 per group of 128".
  std::string scheme(std::string_view module = "m") const {
    const Scheme found = weight(module).scheme();
    return text("{}, {}", to_string(found), to_string(found.input));
  }

  // Modules in the common layouts. In the first three every weight is 0.5.

  Sketch& gptq(const std::string& module, int64_t rows, int64_t columns, int64_t groups) {
    return set(module + ".qweight", I32, {columns / 8, rows}, {0x99999999})
        .set(module + ".qzeros", I32, {groups, rows / 8}, {0x77777777})
        .set(module + ".scales", F16, {groups, rows}, {0.5});
  }

  Sketch& packed(const std::string& module, int64_t rows, int64_t columns, int64_t groups) {
    return set(module + ".weight_packed", I32, {rows, columns / 8}, {0x99999999})
        .set(module + ".weight_shape", I64, {2}, {1.0 * rows, 1.0 * columns})
        .set(module + ".weight_scale", BF16, {rows, groups}, {0.5});
  }

  Sketch& scaled(const std::string& module, DType dtype, std::vector<int64_t> shape,
                 const std::string& suffix, std::vector<int64_t> scale_shape) {
    return set(module + ".weight", dtype, std::move(shape))
        .set(module + "." + suffix, F32, std::move(scale_shape), {0.5});
  }

  /// Codes of 6 and block scales of 448, as Model Optimizer names them.
  Sketch& nvfp4(const std::string& module, int64_t rows, int64_t columns, double global_scale) {
    return set(module + ".weight", U8, {rows, columns / 2}, {0x77})
        .set(module + ".weight_scale", E4M3, {rows, columns / 16}, {448})
        .set(module + ".weight_scale_2", F32, {}, {global_scale})
        .set(module + ".input_scale", F32, {}, {0.25});
  }

  std::string config;
  std::map<std::string, std::string> side_files;
  std::map<std::string, Tensor> tensors;
};

inline constexpr std::string_view kGptq = R"("quant_method": "gptq", "bits": 4, "group_size": 128)";
inline constexpr std::string_view kBlockFp8 =
    R"("quant_method": "fp8", "weight_block_size": [128, 128])";
inline constexpr std::string_view kNvfp4 = R"("quant_method": "modelopt", "quant_algo": "NVFP4")";

/// Later settings win.
inline std::string with(std::string_view settings, std::string_view more) {
  return text("{}, {}", settings, more);
}

/// compressed-tensors with one group, for every linear layer.
inline std::string one_group(std::string_view weights, std::string_view inputs = "") {
  return text(R"("quant_method": "compressed-tensors", "config_groups": {{"group_0": {{
      "targets": ["Linear"], "weights": {{{}}}, "input_activations": {{{}}}}}}})",
              weights, inputs);
}

}  // namespace sprat
