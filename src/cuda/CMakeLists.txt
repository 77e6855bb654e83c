if(NOT SPRAT_CUDA)
  sprat_component(cuda absent.cpp)
  return()
endif()

# sm_80 code also runs on sm_86 and sm_89. GPUs after Hopper compile its PTX when a layer is built.
set(SPRAT_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "GPUs that the portable kernels are built for")

# Kernels are instantiated in one generated file for each family and format, so they build in
# parallel.
set(format_count 15)
math(EXPR last_format "${format_count} - 1")
foreach(family mma wgmma)
  foreach(format RANGE ${last_format})
    configure_file(instance.cu.in ${family}_${format}.cu @ONLY)
    list(APPEND ${family}_sources ${CMAKE_CURRENT_BINARY_DIR}/${family}_${format}.cu)
  endforeach()
endforeach()

sprat_component(cuda
  cost_model.cpp
  expert_images.cpp
  gpu.cpp
  gpu_experts.cpp
  gpu_segment.cpp
  grouping.cpp
  kernel_set.cpp
  kv_cache.cu
  pack.cpp
  plan.cpp
  planner.cpp
  prepare.cu
  prepare_launch.cpp
  quantize_inputs.cu
  reorder_inputs.cu
  route_kernels.cu
  router.cu
  runtime.cpp
  stack.cpp
  stacking.cpp
  upload.cpp
  ${mma_sources})
sprat_component(hopper ${wgmma_sources})
set_target_properties(sprat_cuda PROPERTIES CUDA_ARCHITECTURES "${SPRAT_CUDA_ARCHITECTURES}")
set_target_properties(sprat_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_compile_definitions(sprat_cuda PRIVATE SPRAT_FORMAT_COUNT=${format_count})
foreach(target sprat_cuda sprat_hopper)
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
endforeach()
