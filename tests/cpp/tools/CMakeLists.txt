sprat_test(tools
  inspect_test.cpp
  quantize_model_test.cpp
  verify_test.cpp)
