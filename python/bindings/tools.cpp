// The tools' reports reach Python as the dictionaries that `--json` prints.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "checkpoint/safetensors.h"
#include "sprat/inspect.h"
#include "sprat/quantize_model.h"
#include "sprat/verify.h"
#include "tools/companion_files.h"
#include "tools/names.h"
#include "tools/scheme_plan.h"
#include "tools/staged_folder.h"

namespace sprat::python {
namespace {

namespace fs = std::filesystem;

nb::object dictionary(auto... members) { return nb::handle(&PyDict_Type)(std::move(members)...); }

nb::object report_of(const std::string& line) { return lenient_text(line); }
nb::object report_of(const KernelChoice& choice);
nb::object report_of(const LayerGroup& group);
nb::object report_of(const KernelCheck& check);
nb::object report_of(const WeightError& weight);
nb::object report_of(const SchemeCount& count);

template <class T>
nb::list reports_of(const std::vector<T>& items) {
  nb::list list;
  for (const T& item : items) list.append(report_of(item));
  return list;
}

nb::object report_of(const KernelChoice& choice) {
  return dictionary("tokens"_a = choice.tokens, "activations"_a = to_string(choice.activations),
                    "kernel"_a = choice.kernel);
}

nb::object report_of(const LayerGroup& group) {
  return dictionary("pattern"_a = group.pattern, "count"_a = group.count,
                    "scheme"_a = to_string(group.scheme),
                    "declared_activations"_a = to_string(group.scheme.input),
                    "shape"_a = std::vector{group.rows, group.columns}, "bytes"_a = group.bytes,
                    "kernels"_a = reports_of(group.kernels));
}

nb::object report_of(const KernelCheck& check) {
  return dictionary("name"_a = check.name, "kernel"_a = check.kernel, "error"_a = check.error,
                    "bound"_a = check.bound);
}

nb::object report_of(const WeightError& weight) {
  return dictionary("name"_a = weight.name, "scheme"_a = weight.scheme, "error"_a = weight.error,
                    "rescaled_error"_a = weight.rescaled_error);
}

nb::object report_of(const SchemeCount& count) {
  return dictionary("scheme"_a = count.scheme, "reason"_a = count.reason,
                    "matrices"_a = count.matrices);
}

template <class Work>
auto without_gil(const Work& work) {
  const Unlocked unlocked;
  return work();
}

/// Also lets Python act on a signal, which is how Ctrl-C stops the work.
Progress progress_through(nb::handle callback) {
  return [callback](int64_t done, int64_t total) {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!callback.is_none()) callback(done, total);
  };
}

using Heads = std::map<std::string, std::pair<nb::bytes, int64_t>>;

nb::object inspect_model(const fs::path& folder, const std::optional<Heads>& heads, int device,
                         std::string_view activations, int tensor_parallel, int expert_parallel) {
  const InspectOptions options{device_of(device), parse_activations(activations), tensor_parallel,
                               expert_parallel};
  FileHeads files;
  for (const auto& [name, head] : heads.value_or(Heads{})) {
    files[name] = {{head.first.c_str(), head.first.size()}, head.second};
  }
  const Inspection found = without_gil([&] {
    return heads ? inspect_heads(folder, std::move(files), options) : inspect(folder, options);
  });
  const RankMemory& memory = found.memory;
  return dictionary(
      "dialect"_a = found.dialect, "model_type"_a = found.model_type, "tensors"_a = found.tensors,
      "bytes"_a = found.bytes, "device"_a = to_string(options.device),
      "layers"_a = reports_of(found.groups), "ranks"_a = found.ranks,
      "memory_per_rank"_a = dictionary("experts"_a = memory.experts, "linear"_a = memory.linear,
                                       "other"_a = memory.other, "total"_a = memory.total()),
      "refusals"_a = reports_of(found.refusals));
}

nb::object verify_model(const fs::path& folder, const std::optional<fs::path>& original, int device,
                        std::string_view activations, nb::handle progress) {
  const VerifyOptions options{device_of(device), parse_activations(activations), original,
                              progress_through(progress)};
  const Verification found = without_gil([&] { return verify(folder, options); });
  return dictionary("dialect"_a = found.dialect, "tensors"_a = found.tensors,
                    "bytes"_a = found.bytes, "device"_a = to_string(options.device),
                    "kernels"_a = reports_of(found.kernels),
                    "weights"_a = reports_of(found.weights), "faults"_a = reports_of(found.faults));
}

nb::object write_quantized_model(const fs::path& folder, const fs::path& out,
                                 const std::string& scheme,
                                 const std::vector<std::pair<std::string, std::string>>& overrides,
                                 int64_t shard_bytes, nb::handle progress) {
  QuantizeOptions options{scheme, {}, shard_bytes, progress_through(progress)};
  for (const auto& [pattern, other] : overrides) options.overrides.push_back({pattern, other});
  const QuantizeReport done = without_gil([&] { return quantize_model(folder, out, options); });
  return dictionary("schemes"_a = reports_of(done.schemes), "files"_a = reports_of(done.files),
                    "input_bytes"_a = done.input_bytes, "output_bytes"_a = done.output_bytes,
                    "warnings"_a = reports_of(done.warnings));
}

}  // namespace

void bind_tools(nb::module_& module) {
  module.def("inspect", inspect_model, "folder"_a, "heads"_a.none(), "device"_a, "activations"_a,
             "tensor_parallel"_a, "expert_parallel"_a);
  module.def("verify", verify_model, "folder"_a, "original"_a.none(), "device"_a, "activations"_a,
             "progress"_a.none());
  module.def("quantize_model", write_quantized_model, "folder"_a, "out"_a, "scheme"_a,
             "overrides"_a, "shard_bytes"_a, "progress"_a.none());
  // For refusing before a download.
  module.def(
      "check_target", [](std::string_view scheme) { tools::parse_target(scheme); }, "scheme"_a);
  module.def("companion_patterns", tools::companion_patterns, "only_for_loading"_a);
  module.def("check_is_new", tools::check_is_new, "out"_a);
  module.def(
      "shards_of",
      [](const fs::path& folder) { return checkpoint::shard_names(checkpoint::Folder(folder)); },
      "folder"_a);
  module.def(
      "reason_to_keep",
      [](std::string_view name, int64_t outputs, int64_t inputs, int64_t hidden) {
        const auto role = tools::delicate_role(name, outputs, inputs, hidden);
        return role ? std::optional(describe(*role)) : std::nullopt;
      },
      "name"_a, "outputs"_a, "inputs"_a, "hidden"_a);
}

}  // namespace sprat::python
