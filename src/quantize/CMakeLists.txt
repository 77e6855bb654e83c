sprat_component(quantize
  quantize.cpp
  schemes.cpp)
