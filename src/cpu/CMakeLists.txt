sprat_component(cpu
  backend.cpp
  dispatch.cpp
  isa/scalar.cpp
  kv_cache.cpp
  limits.cpp
  method.cpp
  moe/down.cpp
  moe/expert_weights.cpp
  moe/layer.cpp
  moe/routes.cpp
  moe/up.cpp
  moe/workspace.cpp
  pack.cpp
  panel_queue.cpp
  product.cpp
  router.cpp)

# Only these files are compiled beyond the baseline, and dispatch.cpp asks the CPU before it calls
# one. Their sums stay in registers only when fully optimized, whatever the build type.
function(sprat_isa name)
  target_sources(sprat_cpu PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "-O3;${ARGN}")
endfunction()

if(NOT SPRAT_SIMD)
  return()
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  sprat_isa(avx2 ${avx2})
  set(avx512_bf16 ${avx512} -mavx512bf16 -mavx512vbmi)
  sprat_isa(avx_vnni ${avx2} -mavxvnni)
  sprat_isa(avx512 ${avx512})
  sprat_isa(avx512_bf16 ${avx512_bf16})
  sprat_isa(amx ${avx512_bf16} -mamx-tile -mamx-int8 -mamx-bf16)
  target_compile_definitions(sprat_cpu PRIVATE SPRAT_X86_KERNELS)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  sprat_isa(neon)
  sprat_isa(neon_dot -march=armv8.2-a+dotprod)
  sprat_isa(neon_i8mm -march=armv8.2-a+i8mm)
  target_compile_definitions(sprat_cpu PRIVATE SPRAT_ARM_KERNELS)
endif()
