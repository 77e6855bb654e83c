sprat_test(layouts layouts_test.cpp)
