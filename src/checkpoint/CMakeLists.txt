file(GLOB dialects CONFIGURE_DEPENDS dialects/*.cpp)
sprat_component(checkpoint
  cache_scales.cpp
  catalog.cpp
  checkpoint.cpp
  code_sources.cpp
  dialect.cpp
  draft.cpp
  expert_config.cpp
  expert_layers.cpp
  expert_stack.cpp
  folder.cpp
  json.cpp
  json_text.cpp
  mapped_file.cpp
  module.cpp
  output_file.cpp
  patterns.cpp
  recognition.cpp
  safetensors.cpp
  shard_writer.cpp
  tensor_table.cpp
  ${dialects})
target_link_libraries(sprat_checkpoint PRIVATE nlohmann_json::nlohmann_json sprat_pcre2)

# Standard headers dominate the build of these small files, so they are compiled as one unit, beside
# the two that have a heavy header or hot loops of their own.
set_target_properties(sprat_checkpoint PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(code_sources.cpp json.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
