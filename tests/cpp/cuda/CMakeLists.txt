sprat_test(cuda
  gpu_test.cpp
  layout_test.cpp
  plans_test.cpp
  streams_test.cpp)
