sprat_test(quantize quantize_test.cpp)
