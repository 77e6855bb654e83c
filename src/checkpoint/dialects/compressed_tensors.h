#pragma once

#include <optional>
#include <string>

#include "checkpoint/draft.h"

namespace sprat::checkpoint::compressed_tensors {

/// The `weights` or `input_activations` of a config group.
struct Arguments {
  int64_t bits = 8;
  bool is_float = false;
  bool symmetric = true;
  bool dynamic = false;
  std::string strategy;
  Block block;
};

/// One of the `config_groups`.
struct Group {
  Arguments weights;
  std::optional<Arguments> inputs;
  bool act_order = false;
  bool rounds_outputs = false;
};

Draft read_module(Module& module, const Group& group);

}  // namespace sprat::checkpoint::compressed_tensors
