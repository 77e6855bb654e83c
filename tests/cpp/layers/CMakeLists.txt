sprat_test(layers
  linear_arguments_test.cpp
  linear_fusion_test.cpp
  linear_hard_cases_test.cpp)
