sprat_component(cuda absent.cpp)
