# What needs no GPU is always built, so that every build tests it.
set(sources deferral.cpp dispatcher.cpp host_half.cpp placement.cpp)
if(NOT SPRAT_CUDA)
  sprat_component(hybrid ${sources} absent.cpp)
  return()
endif()

sprat_component(hybrid ${sources}
  conversion.cu
  cost_model.cpp
  exchange.cu
  expert_record.cpp
  fit.cpp
  kind.cpp
  layer.cpp
  pass.cpp
  resources.cpp
  store.cpp)
set_target_properties(sprat_hybrid PROPERTIES CUDA_ARCHITECTURES "${SPRAT_CUDA_ARCHITECTURES}")
target_link_libraries(sprat_hybrid PRIVATE CUDA::cudart_static)
target_compile_options(sprat_hybrid PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
