find_package(GTest REQUIRED)
include(GoogleTest)

# One executable per folder, compiled as a single unit because gtest's headers dominate its build.
function(sprat_test name)
  add_executable(${name}_test ${ARGN})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
  target_link_libraries(${name}_test PRIVATE sprat sprat_internal GTest::gmock_main)
  target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  set_target_properties(${name}_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  gtest_discover_tests(${name}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} DISCOVERY_MODE PRE_TEST)
endfunction()

add_subdirectory(core)
add_subdirectory(checkpoint)
add_subdirectory(quantize)
add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(layers)
