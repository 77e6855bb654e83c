#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "sprat/activation.h"
#include "sprat/expert.h"
#include "sprat/tensor.h"
#include "sprat/weight.h"

namespace sprat {

/// The scales of one attention layer's FP8 cache: one value, or one per KV head.
struct KvScales {
  std::vector<float> key;
  std::vector<float> value;
};

/// The routed experts of one layer, and what the config says of them: all that `Moe` needs.
struct ExpertLayer {
  std::vector<Expert> experts;
  Activation activation;
  bool weight_on_input = false;
};

/// What a checkpoint stores for one layer's routed experts. A host that runs them as a `Moe` needs
/// none of it.
struct ExpertContents {
  std::vector<std::string> modules;              ///< Its part of `Checkpoint::modules`.
  std::vector<std::string> unquantized_tensors;  ///< Its part of `Checkpoint::unquantized_tensors`.
};

/// A model's config and safetensors files, mapped and validated. Tensors and weights keep their
/// files mapped, so they may outlive the checkpoint. Safe to use from several threads.
class Checkpoint {
 public:
  /// Reads the config and the tensors' types and shapes, and no weights. Throws for a damaged
  /// file, a format that sprat cannot run, or a quantized module with a missing or unknown tensor.
  explicit Checkpoint(const std::filesystem::path& folder);

  /// Over tensors that a host has already read. `config` is the text of config.json, and
  /// `side_files` has that of files such as "hf_quant_config.json", by name.
  Checkpoint(std::string_view config, std::vector<Tensor> tensors,
             std::map<std::string, std::string> side_files = {});

  /// The dialect that a folder's config files declare, before any weights are there. Throws for a
  /// format that sprat cannot run.
  static std::string dialect_of(const std::filesystem::path& folder);

  /// Such as "gptq", "awq" or "compressed-tensors"; "none" for an unquantized model.
  const std::string& dialect() const;

  /// The text of config.json.
  const std::string& config() const;

  /// The quantized modules, experts one by one, in natural order.
  const std::vector<std::string>& modules() const;

  /// A quantized module's weight, or a plain `<module>.weight` matrix as it is stored. Stacked
  /// experts go by names such as "mlp.experts.3.up_proj", quantized or not. Reads and checks the
  /// weight's scales, zero points and groups, and none of its codes.
  Weight weight(std::string_view module) const;

  /// The module's bias, one value per row; empty if it has none.
  std::vector<float> bias(std::string_view module) const;

  /// The prefixes under which routed experts are stored, such as "model.layers.0.mlp.experts", in
  /// natural order. They may be quantized or not, and stacked or not.
  const std::vector<std::string>& expert_layers() const;

  /// The experts under one of those prefixes, each read as by `weight` and `bias`. Throws for a
  /// missing expert, projection or static input scale, and for an unknown activation.
  ExpertLayer experts(std::string_view prefix) const;

  /// The names that `experts` accounts for. Reads no tensor.
  ExpertContents expert_contents(std::string_view prefix) const;

  /// The cache scales stored for an attention module, such as "model.layers.0.self_attn".
  std::optional<KvScales> kv_scales(std::string_view attention) const;

  /// The tensors that the host reads itself: all but those of quantized modules (their biases
  /// included) and cache scales.
  const std::vector<std::string>& unquantized_tensors() const;

  /// Any stored tensor, by its full name.
  Tensor tensor(std::string_view name) const;

  /// Takes the files' pages out of resident memory. A loader calls it after packing each layer, so
  /// that the model is never resident twice. Tensors and weights stay valid.
  void release_pages() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace sprat
