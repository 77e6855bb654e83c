# The library's target, and how its parts are compiled.
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)

# Settings for sprat's own sources, tests included.
add_library(sprat_internal INTERFACE)
target_include_directories(sprat_internal INTERFACE ${root}/include ${root}/src)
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
target_include_directories(sprat PUBLIC $<BUILD_INTERFACE:${root}/include>)
target_compile_features(sprat PUBLIC cxx_std_20)

# Each folder of src/ is an object library, sprat_<name>, that becomes part of libsprat.
function(sprat_component name)
  add_library(sprat_${name} OBJECT ${ARGN})
  target_link_libraries(sprat_${name} PRIVATE sprat_internal)
  target_link_libraries(sprat PRIVATE $<BUILD_INTERFACE:sprat_${name}>)
endfunction()
