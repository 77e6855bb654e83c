sprat_test(cpu
  accuracy_test.cpp
  dispatch_test.cpp
  exponentials_test.cpp
  moe_test.cpp
  pack_test.cpp
  panel_queue_test.cpp
  prepare_test.cpp)

# A weak function or a static initializer in a file with AVX flags could run on a CPU without them.
if(SPRAT_SIMD AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_test(NAME Dispatch.AvxCodeCannotReplaceBaselineCode
    COMMAND ${CMAKE_NM} "$<FILTER:$<TARGET_OBJECTS:sprat_cpu>,INCLUDE,isa/(avx|amx)>" COMMAND_EXPAND_LISTS)
  set_tests_properties(Dispatch.AvxCodeCannotReplaceBaselineCode PROPERTIES
    PASS_REGULAR_EXPRESSION "add_avx512_kernels" FAIL_REGULAR_EXPRESSION " W ;_GLOBAL__sub_I")
endif()
