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

FetchContent_Declare(nlohmann_json SYSTEM
  GIT_REPOSITORY https://github.com/nlohmann/json GIT_TAG v3.11.3 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS 3.10)
FetchContent_MakeAvailable(nlohmann_json)

# Distributions ship PCRE2 without a CMake package, so its static library is looked up by name.
find_library(SPRAT_PCRE2_LIBRARY libpcre2-8.a)
find_path(SPRAT_PCRE2_INCLUDE_DIR pcre2.h)
add_library(sprat_pcre2 INTERFACE)
if(SPRAT_PCRE2_LIBRARY AND SPRAT_PCRE2_INCLUDE_DIR)
  target_include_directories(sprat_pcre2 SYSTEM INTERFACE ${SPRAT_PCRE2_INCLUDE_DIR})
  target_link_libraries(sprat_pcre2 INTERFACE ${SPRAT_PCRE2_LIBRARY})
  set(sprat_pcre2_archive ${SPRAT_PCRE2_LIBRARY})
else()
  set(PCRE2_BUILD_PCRE2GREP OFF CACHE BOOL "")
  set(PCRE2_BUILD_TESTS OFF CACHE BOOL "")
  set(PCRE2_STATIC_PIC ON CACHE BOOL "")
  FetchContent_Declare(pcre2 SYSTEM
    GIT_REPOSITORY https://github.com/PCRE2Project/pcre2 GIT_TAG pcre2-10.44 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(pcre2)
  # Keeps its install rules out of a wheel.
  set_property(DIRECTORY ${pcre2_SOURCE_DIR} PROPERTY EXCLUDE_FROM_ALL ON)
  target_link_libraries(sprat_pcre2 INTERFACE pcre2-8-static)
  set(sprat_pcre2_archive $<TARGET_FILE:pcre2-8-static>)
endif()
# A host process may have another PCRE2 loaded, whose symbols must not mix with these.
target_link_options(sprat_pcre2 INTERFACE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,libpcre2-8.a>)
