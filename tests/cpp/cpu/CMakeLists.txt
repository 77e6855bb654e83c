sprat_test(cpu
  accuracy_test.cpp)
