# Libraries come from the system where it has them, and are otherwise fetched at a pinned tag. All
# are header-only or linked statically, so a wheel needs none of them.
include(FetchContent)

find_package(OpenMP REQUIRED COMPONENTS CXX)

FetchContent_Declare(fmt SYSTEM
  GIT_REPOSITORY https://github.com/fmtlib/fmt GIT_TAG 9.1.0 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS 9)
FetchContent_MakeAvailable(fmt)
# Only fmt's headers: core/text.cpp compiles its code.
add_library(sprat_fmt INTERFACE)
target_include_directories(sprat_fmt SYSTEM INTERFACE
  $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)
