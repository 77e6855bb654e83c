find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS
  bindings/checkpoint.cpp
  bindings/device.cpp
  bindings/kv_cache.cpp
  bindings/layouts.cpp
  bindings/linear.cpp
  bindings/module.cpp
  bindings/moe.cpp
  bindings/reference.cpp
  bindings/tensor.cpp
  bindings/tools.cpp
  bindings/weight.cpp)
target_link_libraries(_core PRIVATE sprat sprat_internal)
# One unit, because nanobind's headers dominate the build of each file.
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# Libraries that are linked in stay private, so they cannot clash with torch's copies.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION sprat COMPONENT python)
else()
  # Beside the package's sources, so that PYTHONPATH=python finds it.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/sprat)
endif()
