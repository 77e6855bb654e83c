sprat_test(checkpoint
  producers_test.cpp)
