// Safetensors files and their index either give tensors that lie inside the files, or an `Error`.

#include "checkpoint/safetensors.h"

#include <algorithm>
#include <cstdlib>

#include "checkpoint/tensor_table.h"
#include "parts.h"

namespace sprat::checkpoint {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FileHeads heads;
  for (const auto& [name, bytes] : fuzz::split_files(data, size)) {
    // Such a file is only the head of a longer one.
    heads[name] = {bytes, std::ssize(bytes) + (name.starts_with("head") ? 8 : 0)};
  }
  const Folder folder("model", std::move(heads));
  try {
    std::vector<std::string> notes;
    const TensorTable table(read_model_tensors(folder, Faults(notes)));
    for (const Tensor& tensor : table.all()) {
      if (table.find(tensor.name) != &tensor) std::abort();
      if (tensor.data == nullptr) continue;
      const auto* first = reinterpret_cast<const char*>(tensor.data);
      const auto holds_tensor = [&](const std::string& name) {
        const auto& files = *static_cast<const FileHeads*>(tensor.owner.get());
        const std::string& bytes = files.at(name).bytes;
        return std::less_equal{}(bytes.data(), first) &&
               std::less_equal{}(first + tensor.nbytes(), bytes.data() + bytes.size());
      };
      if (std::ranges::none_of(folder.names(), holds_tensor)) std::abort();
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
  return 0;
}

}  // namespace sprat::checkpoint
