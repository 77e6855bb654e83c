#pragma once

#include <cmath>

#include "checkpoint/folders.h"
#include "checkpoint/shard_writer.h"
#include "checkpoint/sketch.h"

namespace sprat {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

/// A sketch as a folder on disk.
struct Saved : ScratchFolder {
  explicit Saved(const Sketch& sketch) {
    write("config.json", sketch.config);
    std::vector<Tensor> tensors;
    tensors.reserve(sketch.tensors.size());
    for (const auto& [name, tensor] : sketch.tensors) tensors.push_back(tensor);
    const checkpoint::ShardWriter shard(path() / "model.safetensors", tensors);
    for (size_t i = 0; i < tensors.size(); ++i) {
      shard.write(i, 0, {tensors[i].data, static_cast<size_t>(tensors[i].nbytes())});
    }
  }
};

/// Values with a period that fits no row or group, so that a misplaced one shows.
inline std::vector<double> uneven_values(double size, int period = 997) {
  std::vector<double> values(period);
  for (int i = 0; i < period; ++i) values[i] = size * std::sin(i * i) * (1 + i % 7);
  return values;
}

/// Two blocks of an unquantized model, the second with four experts.
inline Sketch plain_model() {
  Sketch sketch("", R"("hidden_size": 128, "hidden_act": "silu", "num_attention_heads": 4,
                       "num_key_value_heads": 2, "vocab_size": 160, "limit": -Infinity, "theta": 1e4)");
  double size = 0.01;
  const auto add = [&](const std::string& module, int64_t rows, int64_t columns) {
    sketch.set(module + ".weight", BF16, {rows, columns}, uneven_values(size *= 1.1));
  };
  add("embed_tokens", 160, 128);
  add("lm_head", 160, 128);
  add("layers.1.mlp.gate", 4, 128);
  add("layers.0.mlp.down_proj", 128, 256);
  for (const char* layer : {"0", "1"}) {
    add(text("layers.{}.q_proj", layer), 200, 128);
    add(text("layers.{}.k_proj", layer), 64, 128);
    sketch.set(text("layers.{}.norm.weight", layer), BF16, {128});
  }
  for (int expert = 0; expert < 4; ++expert) {
    add(text("layers.1.mlp.experts.{}.gate_proj", expert), 256, 128);
    add(text("layers.1.mlp.experts.{}.up_proj", expert), 256, 128);
    add(text("layers.1.mlp.experts.{}.down_proj", expert), 128, 256);
  }
  return sketch.set("layers.0.q_proj.bias", BF16, {200}, uneven_values(1));
}

}  // namespace sprat
