# The CPU kernels and their tests, cross-compiled for Arm and run under qemu-user. It is a project of
# its own because it leaves out whatever needs a library built for Arm.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_TOOLCHAIN_FILE ${CMAKE_CURRENT_LIST_DIR}/toolchain.cmake)
project(sprat_arm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
# The kernels still get -O3.
add_compile_options(-O1)
set(SPRAT_SIMD ON)
set(SPRAT_WERROR ON)

find_package(OpenMP REQUIRED COMPONENTS CXX)
add_library(sprat_fmt INTERFACE)  # The cross compiler finds the system's headers too.
include(../../cmake/components.cmake)
file(GLOB components RELATIVE ${root}/src ${root}/src/*)
list(REMOVE_ITEM components checkpoint layouts tools)
foreach(component IN LISTS components)
  add_subdirectory(${root}/src/${component} ${component})
endforeach()

set(googletest /usr/src/googletest)
add_library(googletest OBJECT ${googletest}/googletest/src/gtest-all.cc
  ${googletest}/googlemock/src/gmock-all.cc ${googletest}/googlemock/src/gmock_main.cc)
target_include_directories(googletest PRIVATE ${googletest}/googletest ${googletest}/googlemock)
target_compile_options(googletest PRIVATE -O0)
set_target_properties(googletest PROPERTIES UNITY_BUILD ON)

set(tests cpu/moe cpu/prepare layers/linear_accuracy layers/linear_hard_cases layers/linear_rounding
  layers/moe_accuracy)
list(TRANSFORM tests REPLACE ".+" "${root}/tests/cpp/\\0_test.cpp")
add_executable(arm_test ${tests})
target_include_directories(arm_test PRIVATE ${root}/tests/cpp)
target_link_libraries(arm_test PRIVATE sprat sprat_internal googletest)
set_target_properties(arm_test PROPERTIES UNITY_BUILD ON)

enable_testing()
set(qemu qemu-aarch64 -L /usr/aarch64-linux-gnu)

# Runs some tests of a path on an emulated CPU, which is about 15 times slower.
function(run_on cpu path name)
  list(TRANSFORM ARGN APPEND "*/${path}" OUTPUT_VARIABLE filter)
  list(JOIN filter ":" filter)
  add_test(NAME ${name}/${path}
    COMMAND ${qemu} -cpu ${cpu} $<TARGET_FILE:arm_test> --gtest_filter=${filter})
  set_tests_properties(${name}/${path} PROPERTIES FAIL_REGULAR_EXPRESSION "SKIPPED;PASSED  . 0 ")
endfunction()

# Each path runs on the oldest CPU that has it, which the next path must then leave alone.
set(cpus cortex-a53 neoverse-n1 max,pauth=off)
set(paths neon neon_dot neon_i8mm)
set(next_paths neon_dot neon_i8mm)
foreach(cpu path next IN ZIP_LISTS cpus paths next_paths)
  run_on(${cpu} ${path} Linear Accuracy.AnyScheme Accuracy.Extreme Accuracy.InputsOfAnySize
    HardCases.*Scale HardCases.ZeroPoints Prepare. Rounding.)
  run_on(${cpu} ${path} Moe MoeSchedule.GivesTheBits MoeAccuracy.EachActivation)
  if(next)
    add_test(NAME Refused/${next}
      COMMAND ${qemu} -cpu ${cpu} $<TARGET_FILE:arm_test> --gtest_filter=Accuracy.Extreme*/${next})
    set_tests_properties(Refused/${next} PROPERTIES PASS_REGULAR_EXPRESSION "lacks ${next}")
  endif()
endforeach()
run_on(max,pauth=off neon_i8mm Long Accuracy.EveryTokenCount MoeAccuracy.AnyLayer)

# A weak function or a static initializer in a file with more flags could run on a CPU without them.
add_test(NAME ExtensionsCannotReplaceBaselineCode
  COMMAND ${CMAKE_NM} "$<FILTER:$<TARGET_OBJECTS:sprat_cpu>,INCLUDE,isa/neon_>" COMMAND_EXPAND_LISTS)
set_tests_properties(ExtensionsCannotReplaceBaselineCode PROPERTIES
  PASS_REGULAR_EXPRESSION "add_neon_dot_kernels" FAIL_REGULAR_EXPRESSION " W ;_GLOBAL__sub_I")
