// config.json and its side files are either understood, patterns included, or refused by an
// `Error`.

#include "checkpoint/expert_config.h"
#include "checkpoint/faults.h"
#include "checkpoint/recognition.h"
#include "parts.h"

namespace sprat::checkpoint {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ConfigFiles files{"", fuzz::split_files(data, size)};
  files.config = files.side_files["config.json"];
  std::vector<std::string> notes;
  const Faults faults(notes);
  faults.attempt([&] {
    const Recognition recognition = recognize(files);
    faults.attempt([&] { expert_activation(recognition.model); });
    faults.attempt([&] { weighs_expert_inputs(recognition.model); });
    faults.attempt([&] { declared_experts(recognition.model); });
    if (!recognition.reader) return;
    const Model model{TensorTable({}), recognition.model};
    for (const char* name : {"lm_head", "model.embed_tokens", "model.layers.0.self_attn.k_proj",
                             "model.layers.11.mlp.experts.3.down_proj"}) {
      // The reader chooses the module's settings before it misses its tensors.
      Module module(model, name, {});
      faults.attempt([&] { recognition.reader->read(module); });
    }
  });
  return 0;
}

}  // namespace sprat::checkpoint
