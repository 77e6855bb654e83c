add_executable(run_layer run_layer.cpp)
target_link_libraries(run_layer PRIVATE sprat::sprat)
if(SPRAT_CUDA)
  target_link_libraries(run_layer PRIVATE CUDA::cudart_static)
  target_compile_definitions(run_layer PRIVATE WITH_CUDA)
endif()

add_test(NAME Example.RunsALayerOfACheckpoint
  COMMAND run_layer ${PROJECT_SOURCE_DIR}/tests/data/checkpoints/awq-gemm-g128)
