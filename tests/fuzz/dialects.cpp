// Whatever tensors a config comes with, all that a checkpoint offers can be read, or is refused by
// an `Error`. The tensors are listed as text, so that a mutation of one leaves the rest intact:
//
//     <name> <number of its type> <extents, separated by commas> <bytes in hex, which repeat>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <sstream>

#include "checkpoint/catalog.h"
#include "parts.h"
#include "sprat/checkpoint.h"

namespace sprat {
namespace {

/// Larger inputs only slow the search.
constexpr int64_t kMostBytes = 1 << 16;
constexpr size_t kMostModules = 12;

/// Each tensor has an allocation of exactly its size, so that any read past it is caught.
std::vector<Tensor> parse_tensors(const std::string& listing) {
  std::vector<Tensor> tensors;
  std::istringstream lines(listing);
  int64_t room = kMostBytes;
  for (std::string name, type, extents, hex; lines >> name >> type >> extents >> hex;) {
    const auto dtype = static_cast<DType>(std::strtoul(type.c_str(), nullptr, 10) % 16);
    Tensor tensor{name, dtype, {}, nullptr, nullptr};
    std::istringstream numbers(extents);
    for (int64_t extent = 0; numbers >> extent; numbers.ignore()) tensor.shape.push_back(extent);
    if (!checkpoint::is_valid_shape(tensor.shape) || tensor.nbytes() > room) continue;
    room -= tensor.nbytes();
    std::vector<uint8_t> bytes(tensor.nbytes());
    const size_t period = std::min(hex.size() / 2, bytes.size());
    for (size_t i = 0; i < period; ++i) std::from_chars(&hex[2 * i], &hex[2 * i + 2], bytes[i], 16);
    for (size_t done = period; done != 0 && done < bytes.size(); done *= 2) {
      std::copy_n(bytes.data(), std::min(done, bytes.size() - done), &bytes[done]);
    }
    tensors.push_back(Tensor::owning(dtype, tensor.shape, std::move(bytes)));
    tensors.back().name = name;
  }
  return tensors;
}

/// The corners are where a wrong stride or extent leaves the tensor.
void read_corners(const Weight& weight) {
  const int64_t rows = weight.rows();
  const int64_t columns = weight.columns();
  weight.slice({0, 1}, {0, columns}).dequantize();
  weight
      .slice({std::max<int64_t>(rows - 17, 0), rows}, {std::max<int64_t>(columns - 37, 0), columns})
      .dequantize();
}

void read_everything(const Checkpoint& stored, checkpoint::Faults faults) {
  std::vector<std::string> modules = stored.modules();
  for (const std::string& name : stored.unquantized_tensors()) {
    modules.emplace_back(checkpoint::parent_of(name));
  }
  modules.resize(std::min(modules.size(), kMostModules));
  for (const std::string& module : modules) {
    faults.attempt([&] {
      const Weight weight = stored.weight(module);
      read_corners(weight);
      stored.bias(module);
      stored.kv_scales(checkpoint::parent_of(module));
    });
  }
  for (const std::string& prefix : stored.expert_layers()) {
    faults.attempt([&] {
      stored.expert_contents(prefix);
      const Expert last = stored.experts(prefix).experts.back();
      read_corners(last.up);
      read_corners(last.slice({last.up.rows() / 2, last.up.rows()}).down);
    });
  }
}

/// As `inspect` does for a model on the hub.
void outline_without_data(const checkpoint::ConfigFiles& files, std::vector<Tensor> tensors,
                          checkpoint::Faults faults) {
  for (Tensor& tensor : tensors) tensor.data = nullptr;
  const checkpoint::Catalog catalog(recognize(files), std::move(tensors), faults);
  for (const std::string& module : catalog.modules()) {
    const checkpoint::Outline outline = catalog.outline(module);
    if (outline.rows < 1 || outline.nbytes < 0) std::abort();
  }
}

}  // namespace
}  // namespace sprat

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  auto files = sprat::fuzz::split_files(data, size);
  const std::string config = files["config.json"];
  const std::vector<sprat::Tensor> tensors = sprat::parse_tensors(files["tensors"]);
  std::vector<std::string> notes;
  const sprat::checkpoint::Faults faults(notes);
  try {
    sprat::outline_without_data({config, files}, tensors, faults);
    sprat::read_everything(sprat::Checkpoint(config, tensors, files), faults);
  } catch (const sprat::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
  return 0;
}
