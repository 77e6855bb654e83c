# A project of its own, against an installed sprat:
#
#     cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 3.25)
project(sprat_examples LANGUAGES CXX)

if(NOT TARGET sprat::sprat)
  find_package(sprat 0.1 REQUIRED)
endif()

add_executable(run_layer run_layer.cpp)
target_link_libraries(run_layer PRIVATE sprat::sprat)
if(SPRAT_CUDA)
  target_link_libraries(run_layer PRIVATE CUDA::cudart_static)
  target_compile_definitions(run_layer PRIVATE WITH_CUDA)
endif()

add_executable(run_moe run_moe.cpp)
target_link_libraries(run_moe PRIVATE sprat::sprat)
