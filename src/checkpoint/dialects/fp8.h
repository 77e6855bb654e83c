#pragma once

#include <optional>

#include "checkpoint/dialect.h"

namespace sprat::checkpoint {

class Fp8Reader final : public Reader {
 public:
  /// `usual_block` serves where the settings name no block size.
  explicit Fp8Reader(const Declaration& config, std::optional<Block> usual_block = std::nullopt);

  std::optional<Draft> read(Module& module) const override;

 private:
  bool has_block_scales(const Module& module, std::string_view suffix, const Draft& draft) const;

  std::optional<Block> block_;
  bool block_is_declared_ = false;
  std::string activation_scheme_;  ///< "static", "dynamic", or empty to go by the tensors.
  bool power_of_two_ = false;
  bool fp4_experts_ = false;
  float max_magnitude_ = 0;
};

}  // namespace sprat::checkpoint
