#include "tools/companion_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>
#include <system_error>

#include "checkpoint/dialect.h"
#include "core/text.h"

namespace sprat::tools {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTemplateFolder = "additional_chat_templates";
/// These describe the stored weights, and would be wrong about the new ones.
constexpr const char* kStale[] = {"config.json", "*.index.json", "quant_cfg.json"};

bool is_companion(const std::string& name) {
  const auto matches = [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), FNM_PERIOD | FNM_PATHNAME) == 0;
  };
  const auto is_settings_of = [&](const checkpoint::Dialect& dialect) {
    return std::ranges::find(dialect.side_files, name) != dialect.side_files.end();
  };
  return std::ranges::any_of(companion_patterns(false), matches) &&
         std::ranges::none_of(kStale, matches) &&
         std::ranges::none_of(checkpoint::dialects(), is_settings_of);
}

/// With those in the folder of further chat templates.
std::vector<std::string> names_in(const checkpoint::Folder& folder) {
  std::vector<std::string> names = folder.names();
  if (std::error_code ignored; fs::is_directory(folder.path() / kTemplateFolder, ignored)) {
    for (const std::string& name : checkpoint::Folder(folder.path() / kTemplateFolder).names()) {
      names.push_back(text("{}/{}", kTemplateFolder, name));
    }
  }
  return names;
}

fs::path real_path_of(const fs::path& path) {
  std::error_code ignored;
  return fs::weakly_canonical(path, ignored);
}

fs::path real_folder_of(const fs::path& path) { return real_path_of(path).parent_path(); }

/// The folder itself, a hub cache's blobs, and wherever the weights really are.
std::set<fs::path> homes_of(const checkpoint::Folder& folder, const Inventory& model) {
  std::set homes{real_path_of(folder.path()), real_path_of(folder.path()) / kTemplateFolder};
  if (real_path_of(folder.path()).parent_path().filename() == "snapshots") {
    homes.insert(real_path_of(folder.path() / "../../blobs"));
  }
  for (const checkpoint::MappedFile* shard : model.mappings)
    homes.insert(real_folder_of(shard->path()));
  return homes;
}

void check_is_the_models(const fs::path& path, const std::set<fs::path>& homes) {
  if (homes.contains(real_folder_of(path))) return;
  fail(
      "{}: this links to a file in {}, away from the model's own; put a copy in its place if it "
      "belongs to the model",
      path.string(), real_folder_of(path).string());
}

}  // namespace

std::vector<std::string> companion_patterns(bool only_for_loading) {
  std::vector<std::string> patterns{"*.json",          "*.jinja",    "*.txt", "*.model",
                                    "*.model.v[0-9]*", "*.tiktoken", "*.spm", "*.codes"};
  if (!only_for_loading) {
    patterns.insert(patterns.end(),
                    {"*.py", "LICENSE*", "NOTICE*", text("{}/*.jinja", kTemplateFolder)});
  }
  return patterns;
}

std::vector<std::pair<std::string, checkpoint::File>> companion_files(
    const checkpoint::Folder& folder, const Inventory& model) {
  const std::set<fs::path> homes = homes_of(folder, model);
  check_is_the_models(folder.path() / "config.json", homes);
  std::vector<std::pair<std::string, checkpoint::File>> files;
  for (const std::string& name : names_in(folder)) {
    std::error_code ignored;
    const fs::path path = folder.path() / name;
    if (!is_companion(name) || fs::is_directory(path, ignored)) continue;
    // A package's __init__.py is rightly empty.
    files.emplace_back(name,
                       fs::file_size(path, ignored) == 0 ? checkpoint::File{} : folder.open(name));
    check_is_the_models(path, homes);
  }
  return files;
}

}  // namespace sprat::tools
