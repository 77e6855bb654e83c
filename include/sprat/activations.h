#pragma once

#include <cstdint>
#include <string_view>

namespace sprat {

/// The precision at which a layer multiplies its input.
enum class Activations : uint8_t {
  Auto,      ///< The faster of `Wide` and `Declared`.
  Wide,      ///< At least bf16's accuracy, whatever the checkpoint declares.
  Declared,  ///< Rounded as the checkpoint declares, emulated where the device lacks the type.
  Int8,      ///< On the CPU, int8 per group even for weight-only checkpoints. On a GPU, `Auto`.
};

/// "auto", "wide", "declared" or "int8".
std::string_view to_string(Activations activations);

/// The inverse of `to_string`. Throws for any other name.
Activations parse_activations(std::string_view name);

}  // namespace sprat
