sprat_test(quantize
  kv_cache_test.cpp
  quantize_test.cpp)
