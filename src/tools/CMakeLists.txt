sprat_component(tools
  applied_values.cpp
  bf16_pieces.cpp
  companion_files.cpp
  completeness.cpp
  damage.cpp
  engine_warnings.cpp
  inspect.cpp
  inventory.cpp
  kernel_check.cpp
  layer_preview.cpp
  names.cpp
  output_config.cpp
  pacer.cpp
  pieces.cpp
  quantize_model.cpp
  quantized_pieces.cpp
  scheme_plan.cpp
  staged_folder.cpp
  verify.cpp
  weight_error.cpp)
# Standard headers dominate the build of these small files, and only two have hot loops.
set_target_properties(sprat_tools PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(sprat_tools PRIVATE $<$<CONFIG:Release>:-O2>)
set_source_files_properties(applied_values.cpp weight_error.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
