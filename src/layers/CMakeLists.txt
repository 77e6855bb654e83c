sprat_component(layers
  device.cpp
  kv_cache.cpp
  linear.cpp
  moe.cpp
  router.cpp)
