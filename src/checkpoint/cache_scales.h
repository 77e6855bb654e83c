#pragma once

#include <map>
#include <string>

#include "checkpoint/tensor_table.h"

namespace sprat::checkpoint {

struct CacheScaleTensors {
  const Tensor* key = nullptr;
  const Tensor* value = nullptr;
};

using CacheScales = std::map<std::string, CacheScaleTensors, std::less<>>;

/// The scales of the KV cache in every producer's spelling, by attention module. A key scale counts
/// only together with a value scale, since some models have a parameter of the same name.
CacheScales find_cache_scales(const TensorTable& tensors);

}  // namespace sprat::checkpoint
