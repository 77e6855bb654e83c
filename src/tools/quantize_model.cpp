#include "sprat/quantize_model.h"

#include <utility>

#include "checkpoint/json_text.h"
#include "checkpoint/safetensors.h"
#include "core/text.h"
#include "tools/companion_files.h"
#include "tools/engine_warnings.h"
#include "tools/output_config.h"
#include "tools/pieces.h"
#include "tools/staged_folder.h"

namespace sprat {
namespace tools {
namespace {

/// Keeps a header well within the format's limit.
constexpr size_t kMostShardTensors = 100'000;

struct Shard {
  std::string name;
  std::vector<const Piece*> pieces;
  size_t tensors = 0;
  int64_t bytes = 0;
};

std::vector<Shard> deal_to_shards(const std::vector<Piece>& pieces, int64_t most_bytes) {
  std::vector<Shard> shards(1);
  for (const Piece& piece : pieces) {
    int64_t bytes = 0;
    for (const Tensor& tensor : piece.tensors) bytes += tensor.nbytes();
    const Shard& last = shards.back();
    if (!last.pieces.empty() &&
        (last.bytes + bytes > most_bytes || last.tensors >= kMostShardTensors)) {
      shards.emplace_back();
    }
    shards.back().pieces.push_back(&piece);
    shards.back().tensors += piece.tensors.size();
    shards.back().bytes += bytes;
  }
  if (shards.size() > checkpoint::kMaxShards) {
    fail("shards of {} bytes would be {} files, over the limit of {}", most_bytes, shards.size(),
         checkpoint::kMaxShards);
  }
  for (size_t i = 0; i < shards.size(); ++i) {
    shards[i].name = shards.size() == 1
                         ? std::string(checkpoint::kSingleFile)
                         : text("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
  }
  return shards;
}

void write_shard(const Shard& shard, const std::filesystem::path& folder, Pacer& pacer) {
  std::vector<Tensor> tensors;
  for (const Piece* piece : shard.pieces) {
    tensors.insert(tensors.end(), piece->tensors.begin(), piece->tensors.end());
  }
  const checkpoint::ShardWriter writer(folder / shard.name, tensors);
  pacer.on_release = [&] { writer.file().start_storing(); };
  size_t first_tensor = 0;
  for (const Piece* piece : shard.pieces) {
    piece->write({writer, first_tensor, pacer});
    first_tensor += piece->tensors.size();
  }
  pacer.on_release = nullptr;
  writer.file().finish();
}

std::string index_of(const std::vector<Shard>& shards, int64_t bytes) {
  using checkpoint::json_object;
  checkpoint::JsonMembers weight_map;
  for (const Shard& shard : shards) {
    for (const Piece* piece : shard.pieces) {
      for (const Tensor& tensor : piece->tensors) {
        weight_map.emplace_back(tensor.name, checkpoint::json_string(shard.name));
      }
    }
  }
  return json_object({{"metadata", json_object({{"total_size", std::to_string(bytes)}})},
                      {"weight_map", json_object(weight_map)}}) +
         '\n';
}

}  // namespace
}  // namespace tools

QuantizeReport quantize_model(const std::filesystem::path& folder, const std::filesystem::path& out,
                              const QuantizeOptions& options) {
  // All that can be refused is refused before the first byte is written.
  tools::check_is_new(out);
  const checkpoint::Folder source(folder);
  tools::Inventory model;
  model.read(source);
  const tools::SchemePlan plan(model, options);
  const std::vector<tools::Piece> pieces = plan_pieces(model, plan);
  const std::vector<tools::Shard> shards = tools::deal_to_shards(pieces, options.shard_bytes);
  const auto companions = tools::companion_files(source, model);
  const std::string config = output_config(model, plan);

  QuantizeReport report{plan.counts(), {}, model.bytes};
  report.warnings = engine_warnings(model, plan);
  int64_t work = 0;
  for (const tools::Piece& piece : pieces) work += piece.bytes_read;
  for (const tools::Shard& shard : shards) report.output_bytes += shard.bytes;

  tools::StagedFolder staged(out, report.output_bytes);
  const auto write = [&](std::string_view name, std::string_view content) {
    const std::filesystem::path path = staged.path() / name;
    std::error_code ignored;  // The write then says what is wrong.
    std::filesystem::create_directory(path.parent_path(), ignored);
    checkpoint::write_file(path, content);
    report.files.emplace_back(name);
  };
  tools::Pacer pacer({&model}, work, options.progress, *options.executor);
  for (const tools::Shard& shard : shards) {
    tools::write_shard(shard, staged.path(), pacer);
    report.files.push_back(shard.name);
  }
  if (shards.size() > 1)
    write(checkpoint::kIndexFile, tools::index_of(shards, report.output_bytes));
  for (const auto& [name, file] : companions) write(name, file.bytes);
  pacer.finish();
  // Last, so that what a killed process leaves behind is no model.
  write("config.json", config);
  staged.publish();
  return report;
}

}  // namespace sprat
