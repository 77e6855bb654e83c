cmake_minimum_required(VERSION 3.25)
project(sprat VERSION 0.1.0 LANGUAGES CXX)

include(CheckLanguage)
if(NOT DEFINED SPRAT_CUDA)
  check_language(CUDA)
  set(have_nvcc ${CMAKE_CUDA_COMPILER})
endif()
if(have_nvcc)
  set(have_nvcc ON)
endif()
option(SPRAT_CUDA "Build the CUDA kernels" ${have_nvcc})
option(SPRAT_PYTHON "Build the Python extension" OFF)
option(SPRAT_TESTS "Build the tests, examples and benchmarks" OFF)
option(SPRAT_WERROR "Treat warnings as errors" OFF)
option(SPRAT_FUZZ "Link the fuzzers among the tests to clang's libFuzzer" OFF)
set(SPRAT_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(SPRAT_CUDA)
  enable_language(CUDA)
  find_package(CUDAToolkit 12.5 REQUIRED)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # Debian 12 has CMake 3.25.1, which lacks it.
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
endif()
include(cmake/dependencies.cmake)

# Settings for sprat's own sources, tests included.
add_library(sprat_internal INTERFACE)
target_include_directories(sprat_internal INTERFACE include src)
target_link_libraries(sprat_internal INTERFACE sprat_fmt OpenMP::OpenMP_CXX)
# Rounding formulas are bit-exact, so only an explicit FMA may fuse. Nothing reads errno or
# floating-point flags, and saying so lets loops vectorize.
target_compile_options(sprat_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno;-fno-trapping-math>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${SPRAT_WERROR}>>:-Werror>")

if(SPRAT_SANITIZE)
  target_compile_options(sprat_internal INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${SPRAT_SANITIZE};-fno-sanitize-recover=all;-g1>")
  target_link_options(sprat_internal INTERFACE -fsanitize=${SPRAT_SANITIZE})
endif()

add_library(sprat STATIC)
add_library(sprat::sprat ALIAS sprat)
target_include_directories(sprat PUBLIC include)
target_compile_features(sprat PUBLIC cxx_std_20)

# Each folder of src/ is an object library, sprat_<name>, that becomes part of libsprat.
function(sprat_component name)
  add_library(sprat_${name} OBJECT ${ARGN})
  target_link_libraries(sprat_${name} PRIVATE sprat_internal)
  target_link_libraries(sprat PRIVATE sprat_${name})
endfunction()

add_subdirectory(src/core)
add_subdirectory(src/checkpoint)
add_subdirectory(src/quantize)
add_subdirectory(src/reference)
add_subdirectory(src/layouts)
add_subdirectory(src/cpu)
add_subdirectory(src/cuda)
add_subdirectory(src/layers)
add_subdirectory(src/tools)

if(SPRAT_PYTHON)
  add_subdirectory(python)
endif()
if(SPRAT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  add_subdirectory(examples)
  if(SPRAT_CUDA)
    add_subdirectory(bench/cuda)
  endif()
endif()
