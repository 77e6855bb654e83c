#pragma once

// What a module's name says of it. A checkpoint records no classes, so names are all there is.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"

namespace sprat::tools {

enum class Role : uint8_t {
  Linear,
  Table,    ///< An embedding, or another matrix that is no linear layer.
  Router,   ///< Or a gate. Many models hold these as bare parameters.
  Head,     ///< Gives the logits.
  Narrow,   ///< Gives gates or step sizes, which amplify rounding errors and save next to nothing.
  Encoder,  ///< Of images or sound.
  Outside,  ///< In none of the repeated blocks.
};

/// Of a matrix [outputs, inputs] in a model of that hidden size, which is 0 if unknown.
Role role_of(std::string_view name, int64_t outputs, int64_t inputs, int64_t hidden);

/// `Router` or `Narrow`, if a module that is known to be a linear layer is one.
std::optional<Role> delicate_role(std::string_view name, int64_t outputs, int64_t inputs,
                                  int64_t hidden);

/// Whether a module or tensor belongs to an encoder of images or sound.
bool is_in_encoder(std::string_view name);

/// Whether a `Table` embeds tokens or positions, and is no matrix of biases or gains.
bool is_embedding(std::string_view name);

/// "output head" and so on.
std::string_view describe(Role role);

/// Whether the model holds this matrix as [inputs, outputs] when it is unquantized, as GPT-2 does.
bool is_conv1d(const checkpoint::Json& config, std::string_view name);

/// Whether tensor parallelism cuts the layer's inputs, and not its outputs.
bool is_row_parallel(std::string_view name);

/// The module that engines run this one together with, such as "q_proj" for "k_proj"; otherwise
/// the module itself.
std::string first_of_fused(std::string_view name);

/// The parts of a name between its dots.
std::vector<std::string_view> parts_of(std::string_view name);
bool is_number(std::string_view part);
/// "a.*.b" of "a.12.b".
std::string without_numbers(std::string_view name);

}  // namespace sprat::tools
