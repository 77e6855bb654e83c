#include "checkpoint/catalog.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/text.h"

namespace sprat::checkpoint {
namespace {

/// Every dialect's names count, so that one's tensors never pass as plain in another's checkpoint.
bool is_named_in(std::vector<std::string_view> Dialect::* suffixes, const Tensor& tensor) {
  const std::string_view leaf = leaf_of(tensor.name);
  return std::ranges::any_of(dialects(), [&](const Dialect& dialect) {
    return std::ranges::find(dialect.*suffixes, leaf) != (dialect.*suffixes).end();
  });
}

bool holds_codes(const Tensor& tensor) {
  return !is_wide_float(tensor.dtype) &&
         (leaf_of(tensor.name) == "weight" || is_named_in(&Dialect::codes, tensor));
}

bool is_companion(const Tensor& tensor) { return is_named_in(&Dialect::companions, tensor); }

/// Routers keep these beside their weight. They choose experts, and play no part in its product.
bool steers_routing(const Tensor& tensor) {
  const std::string_view leaf = leaf_of(tensor.name);
  return leaf == "e_score_correction_bias" || leaf == "tid2eid";
}

/// Throws for a tensor that only makes sense in a quantized module. Unsigned and wide integers
/// pass, since masks and tables of token numbers have those types.
void check_fit_for_host(const Tensor& tensor) {
  if (is_companion(tensor)) fail("{}: found no quantized weight that this belongs to", tensor.name);
  const bool narrow =
      tensor.dtype == DType::E4M3 || tensor.dtype == DType::E5M2 || tensor.dtype == DType::I8;
  if (narrow && tensor.shape.size() > 1) {
    reject(tensor, "a floating-point tensor, or a quantized module's weight with its scale");
  }
}

Draft read_plain(Module& module) {
  Draft draft = take_plain(module);
  draft.nbytes = module.peek("weight").nbytes();
  return draft;
}

Outline outline_of(const Draft& draft) {
  Outline outline{draft.rows, draft.columns, draft.scheme, draft.nbytes, draft.scales_inputs};
  if (!is_plain(draft.scheme.code)) outline.scheme.scale_type = draft.scales.tensor.dtype;
  return outline;
}

/// The projection's own share of what was read from a stack's module.
Outline share_of(Outline outline, const ExpertStack& stack, Projection projection) {
  const int64_t parts = stack.parts_with(projection);
  outline.rows /= parts;
  outline.nbytes /= parts;
  return outline;
}

}  // namespace

Catalog::Catalog(Recognition recognition, std::vector<Tensor> tensors, Faults faults)
    : recognition_(std::move(recognition)),
      model_{TensorTable(with_usual_stack_names(std::move(tensors))), recognition_.model},
      uses_(model_.tensors.all().size()) {
  const TensorTable& table = model_.tensors;
  recognize_undeclared(table, recognition_);
  faults.attempt([&] { add_cache_scales(); });
  std::set<std::string_view> stacks;
  std::set<std::string_view> modules;
  for (const Tensor& tensor : table.all()) {
    const std::string_view parent = parent_of(tensor.name);
    if (const auto stack = ExpertStack::name_for(tensor); stack && !is_wide_float(tensor.dtype)) {
      stacks.insert(*stack);
    } else if (holds_codes(tensor) ||
               (is_companion(tensor) && table.find(parent, "weight") != nullptr)) {
      if (parent.empty()) fail("{}: found a quantized tensor outside any module", tensor.name);
      modules.insert(parent);
    }
  }
  Outlines found;
  for (const std::string_view name : stacks) {
    if (!faults.attempt([&] { add_stack(name, found); })) write_off(name);
  }
  for (const std::string_view name : modules) {
    if (!faults.attempt([&] { add_module(name, found); })) write_off(name);
  }
  for (const Tensor& tensor : table.all()) {
    const Use use = use_of(tensor);
    if (use == Use::Unknown && !faults.attempt([&] { check_fit_for_host(tensor); })) continue;
    if (use != Use::Module && use != Use::CacheScale) host_tensors_.push_back(tensor.name);
  }
  std::ranges::sort(host_tensors_, natural_less);
  std::ranges::sort(found, natural_less, &Outlines::value_type::first);
  for (auto& [name, outline] : found) {
    if (!modules_.empty() && modules_.back() == name) {
      fail("{}: this expert is stored both in a stack and on its own", name);
    }
    modules_.push_back(std::move(name));
    outlines_.push_back(outline);
  }
}

void Catalog::add_cache_scales() {
  if (!recognition_.reader) return;
  cache_scales_ = find_cache_scales(tensors());
  const bool fp8 = recognition_.reader->has_fp8_cache();
  for (const auto& [attention, scales] : cache_scales_) {
    use_of(*scales.key) = use_of(*scales.value) = fp8 ? Use::CacheScale : Use::OtherCacheScale;
  }
  if (!fp8) cache_scales_.clear();
}

void Catalog::add_module(std::string_view name, Outlines& found) {
  tensors().of_module(text("{}.", name));  // Throws before too many are copied.
  if (const auto outline = account_for(module_named(name))) found.emplace_back(name, *outline);
}

void Catalog::add_stack(std::string_view name, Outlines& found) {
  const ExpertStack stack(model_, name);
  for (const Projection projection : stack.projections()) {
    // All experts have the same types and shapes, so one stands for the rest.
    const std::optional<Outline> outline = account_for(stack.module(0, projection));
    if (!outline) fail("{}: only a part of these stacked experts is quantized", name);
    check_tensor_count(name, found.size() + stack.experts());
    for (int64_t expert = 0; expert < stack.experts(); ++expert) {
      found.emplace_back(stack.module_name(expert, projection),
                         share_of(*outline, stack, projection));
    }
  }
}

std::optional<Outline> Catalog::account_for(Module module) {
  const std::optional<Draft> draft = read(module);
  for (const Module::Entry& entry : module.entries()) {
    use_of(*entry.stored) = draft ? Use::Module : Use::Host;
  }
  return draft ? std::optional(outline_of(*draft)) : std::nullopt;
}

void Catalog::write_off(std::string_view name) {
  for (const Tensor& tensor : tensors().starting_with(text("{}.", name)))
    use_of(tensor) = Use::Module;
}

std::optional<Draft> Catalog::read(Module& module) const {
  if (!recognition_.reader) {
    fail(
        "{}: found the tensors of a quantized module, but config.json has no "
        "quantization_config and no side file declares a format",
        module.name());
  }
  std::optional<Draft> draft = recognition_.reader->read(module);
  if (!draft) return draft;
  for (const Module::Entry& entry : module.entries()) {
    if (entry.taken) draft->nbytes += entry.tensor.nbytes();
  }
  if (module.has("bias")) module.take_vector("bias", kFloats, draft->rows);
  module.check_all_taken(dialect());
  return draft;
}

bool Catalog::is_unapplied_scale(const Tensor& tensor) const {
  const Use use = uses_[tensors().index_of(tensor)];
  const std::string_view leaf = leaf_of(tensor.name);
  return use == Use::OtherCacheScale ||
         (use == Use::Host && (is_companion(tensor) || leaf.ends_with("_zero_point")));
}

bool Catalog::is_quantized(std::string_view name) const {
  return std::ranges::binary_search(modules_, name, natural_less);
}

Module Catalog::module_named(std::string_view name) const {
  std::vector<Module::Entry> entries;
  for (const Tensor& tensor : tensors().starting_with(text("{}.", name))) {
    // Cache scales may sit under a projection's name, but play no part in its product.
    const Use use = uses_[tensors().index_of(tensor)];
    if (use == Use::CacheScale || use == Use::OtherCacheScale || steers_routing(tensor)) continue;
    entries.push_back({tensor.name.substr(name.size() + 1), tensor, &tensor});
  }
  return {model_, std::string(name), std::move(entries)};
}

Catalog::Location Catalog::locate(std::string_view name) const {
  Module module = module_named(name);
  if (module.has("weight") ||
      std::ranges::any_of(module.entries(), holds_codes, &Module::Entry::tensor)) {
    return {std::move(module)};
  }
  if (const auto part = ExpertName::parse(name);
      part && ExpertStack::exists(tensors(), part->stack)) {
    const ExpertStack stack(model_, part->stack);
    if (stack.has(*part) && stack.module_name(part->expert, part->projection) == name) {
      return {stack.module(part->expert, part->projection), stack, part->projection};
    }
  }
  fail("{}: the checkpoint has no module of this name with a weight", name);
}

Outline Catalog::outline(std::string_view name) const {
  const auto found = std::ranges::lower_bound(modules_, name, natural_less);
  if (found != modules_.end() && *found == name) return outlines_[found - modules_.begin()];
  auto [module, stack, projection] = locate(name);
  const Outline outline = outline_of(read_plain(module));
  return stack ? share_of(outline, *stack, projection) : outline;
}

Weight Catalog::weight(std::string_view name) const {
  auto [module, stack, projection] = locate(name);
  std::optional<Draft> draft;
  if (is_quantized(name)) draft = read(module);
  if (!draft) draft = read_plain(module);
  draft->name = name;
  StoredWeight stored = std::move(*draft).finish();
  return stack ? stack->select(std::move(stored), projection) : Weight(std::move(stored));
}

std::vector<float> Catalog::bias(std::string_view name) const {
  const auto [module, stack, projection] = locate(name);
  if (!module.has("bias")) return {};
  std::vector<float> values = finite_values(module.peek("bias"));
  return stack ? stack->select(std::move(values), projection) : values;
}

std::optional<KvScales> Catalog::kv_scales(std::string_view attention) const {
  const auto found = cache_scales_.find(attention);
  if (found == cache_scales_.end()) return std::nullopt;
  return KvScales{positive_values(*found->second.key), positive_values(*found->second.value)};
}

}  // namespace sprat::checkpoint
