sprat_component(layers
  device.cpp
  linear.cpp)
