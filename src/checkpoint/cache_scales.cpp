#include "checkpoint/cache_scales.h"

#include <utility>

#include "checkpoint/module.h"

namespace sprat::checkpoint {
namespace {

/// Suffixes of the attention module. Longer ones come first, as the shorter would match them too.
constexpr std::pair<std::string_view, std::string_view> kSpellings[] = {
    {"k_proj.k_scale", "v_proj.v_scale"},
    {"qkv_proj.k_scale", "qkv_proj.v_scale"},
    {"k_proj.output_scale", "v_proj.output_scale"},
    {"k_scale", "v_scale"},
    {"kv_scale", "kv_scale"}};

void check_scale(const Tensor& scale) {
  if (!is_activation_type(scale.dtype) || scale.elements() == 0 ||
      (scale.elements() > 1 && scale.elements() != scale.shape[0])) {
    reject(scale, "one floating-point scale, or one for each head");
  }
}

}  // namespace

CacheScales find_cache_scales(const TensorTable& tensors) {
  CacheScales found;
  for (const Tensor& key : tensors.all()) {
    for (const auto& [key_suffix, value_suffix] : kSpellings) {
      std::string_view attention = key.name;
      if (!attention.ends_with(key_suffix)) continue;
      attention.remove_suffix(key_suffix.size());
      if (!attention.ends_with('.')) continue;
      attention.remove_suffix(1);
      if (const Tensor* value = tensors.find(attention, value_suffix)) {
        check_scale(key);
        check_scale(*value);
        found.emplace(attention, CacheScaleTensors{&key, value});
      }
      break;
    }
  }
  return found;
}

}  // namespace sprat::checkpoint
