#include "tools/engine_warnings.h"

#include <algorithm>

#include "core/text.h"
#include "tools/output_config.h"

namespace sprat::tools {
namespace {

bool transformers_joins(const Scheme& scheme) {
  const std::string_view format = format_of(scheme);
  if (format == "float-quantized") return scheme.group_size == 0;
  return format == "pack-quantized" || format == "mxfp4-pack-quantized";
}

/// Empty if there are none.
std::string misread_experts(const Inventory& model, const SchemePlan& plan) {
  std::vector<Scheme> schemes;
  bool stacked = false;
  for (const ExpertMatrices& layer : model.expert_layers) {
    stacked |= checkpoint::ExpertStack::exists(model.catalog->tensors(), layer.prefix);
    for (const Matrix* matrix : layer.matrices()) {
      const Scheme scheme = plan[*matrix].scheme.value_or(matrix->outline.scheme);
      if (std::ranges::find(schemes, scheme) == schemes.end()) schemes.push_back(scheme);
    }
  }
  if (std::ranges::all_of(schemes, is_plain, &Scheme::code)) {
    const bool quantizes = std::ranges::any_of(
        model.linears, [&](const Matrix& matrix) { return plan[matrix].quantizes(); });
    return quantizes && !schemes.empty() && !stacked ? "unquantized experts in a quantized model"
                                                     : "";
  }
  if (stacked) return "quantized experts of a model that stores them in stacks";
  if (schemes.size() > 1) return "experts in several schemes";
  return transformers_joins(schemes[0]) ? "" : text("experts in {}", to_string(schemes[0]));
}

}  // namespace

std::vector<std::string> engine_warnings(const Inventory& model, const SchemePlan& plan) {
  const std::string experts = misread_experts(model, plan);
  if (experts.empty()) return {};
  return {
      text("transformers on its own may load {} wrongly, and without an error; run this "
           "model with sprat, or with SGLang and sprat's plugin",
           experts)};
}

}  // namespace sprat::tools
