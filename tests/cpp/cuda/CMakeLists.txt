sprat_test(cuda
  gpu_test.cpp
  groups_test.cpp
  layout_test.cpp
  plans_test.cpp
  streams_test.cpp
  upload_test.cpp)

# Only Hopper can run the tests, so for other GPUs a sample of the portable kernels is compiled.
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  add_library(other_gpus OBJECT other_gpus.cu)
  target_link_libraries(other_gpus PRIVATE sprat_internal)
  target_compile_options(other_gpus PRIVATE --expt-relaxed-constexpr)
  set_target_properties(other_gpus PROPERTIES CUDA_ARCHITECTURES "89-real;100-real;120-real")
endif()
