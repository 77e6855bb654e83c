#include "checkpoint/recognition.h"

#include <algorithm>

#include "core/text.h"

namespace sprat::checkpoint {
namespace {

std::string read_text(const File& file) {
  Json::check_size(file.size, file.path);
  return std::string(file.bytes);
}

Json method_of(const Json& settings) {
  return settings["quant_method"].or_else(settings["method"]);
}

const Dialect* dialect_declared_by(const Json& settings) {
  const std::string method = method_of(settings).keyword();
  const auto found = std::ranges::find_if(
      dialects(), [&](const Dialect& dialect) { return dialect.declared_by(method, settings); });
  return found == dialects().end() ? nullptr : &*found;
}

[[noreturn]] void refuse_unknown(const Json& settings) {
  if (!method_of(settings) && settings["load_in_4bit"].or_else(settings["load_in_8bit"])) {
    fail("{} describes bitsandbytes weights, which sprat cannot run", settings.place());
  }
  std::string names;
  for (const Dialect& dialect : dialects())
    names += text("{}{}", names.empty() ? "" : ", ", dialect.name);
  method_of(settings).reject(text("a format that sprat runs: {}", names));
}

/// Every object that holds settings, the most authoritative first.
std::vector<Json> find_settings(const ConfigFiles& files, const Json& config, const Json& model) {
  std::vector<Json> found;
  for (const std::string_view key : {"quantization_config", "compression_config"}) {
    found.push_back(config[key]);
    found.push_back(model[key]);
  }
  for (const Dialect& dialect : dialects()) {
    for (const std::string_view name : dialect.side_files) {
      const auto file = files.side_files.find(std::string(name));
      if (file == files.side_files.end()) continue;
      const Json root = Json::parse(file->second, (files.folder / name).string());
      found.push_back(root["quantization"].or_else(root));
    }
  }
  std::erase_if(found, [](const Json& settings) { return settings.is_empty(); });
  return found;
}

}  // namespace

ConfigFiles ConfigFiles::read(const Folder& folder) {
  ConfigFiles files{read_text(folder.open("config.json")), {}, folder.path()};
  for (const Dialect& dialect : dialects()) {
    for (const std::string_view name : dialect.side_files) {
      if (folder.has(name)) files.side_files.emplace(name, read_text(folder.open(name)));
    }
  }
  return files;
}

Recognition recognize(const ConfigFiles& files) {
  const Json config = Json::parse(files.config, (files.folder / "config.json").string());
  const Json model = config["text_config"].or_else(config);
  // MLX repeats these keys in `quantization_config`, where they would pass for GPTQ's.
  if (const Json mlx = config["quantization"]; mlx.is_object() && mlx["bits"]) {
    fail("{} describes MLX weights, which sprat cannot run", mlx.place());
  }
  std::vector<Json> sources = find_settings(files, config, model);
  if (sources.empty()) return {model};
  const Dialect* dialect = dialect_declared_by(sources.front());
  if (dialect == nullptr) refuse_unknown(sources.front());
  std::erase_if(sources, [&](const Json& other) { return dialect_declared_by(other) != dialect; });
  return {model, dialect, dialect->open({model, std::move(sources)})};
}

void recognize_undeclared(const TensorTable& tensors, Recognition& recognition) {
  for (const Dialect& dialect : dialects()) {
    if (recognition.dialect != nullptr) return;
    if (dialect.evident_in == nullptr || !dialect.evident_in(tensors)) continue;
    recognition.dialect = &dialect;
    recognition.reader =
        dialect.open({recognition.model, {recognition.model["quantization_config"]}});
  }
}

}  // namespace sprat::checkpoint
