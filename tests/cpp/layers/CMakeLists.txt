sprat_test(layers
  linear_accuracy_test.cpp
  linear_arguments_test.cpp
  linear_contract_test.cpp
  linear_fusion_test.cpp
  linear_hard_cases_test.cpp
  linear_rounding_test.cpp)
