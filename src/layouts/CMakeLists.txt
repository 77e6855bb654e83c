sprat_component(layouts
  marlin.cpp
  marlin_weight.cpp
  nvfp4_factors.cpp
  rearrange.cpp
  tiles.cpp)
