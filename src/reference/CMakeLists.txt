sprat_component(reference linear.cpp)
