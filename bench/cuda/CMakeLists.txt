add_executable(sprat_cuda_plans plans.cu)
target_link_libraries(sprat_cuda_plans PRIVATE sprat sprat_internal CUDA::cudart_static)
target_compile_options(sprat_cuda_plans PRIVATE --expt-relaxed-constexpr)
set_target_properties(sprat_cuda_plans PROPERTIES CUDA_ARCHITECTURES "${SPRAT_CUDA_ARCHITECTURES}")
