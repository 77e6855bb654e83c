#include "tools/companion_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <system_error>

#include "checkpoint/dialect.h"
#include "core/text.h"

namespace sprat::tools {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCompanions[] = {"*.json", "*.jinja", "*.txt",    "*.model", "*.tiktoken",
                                       "*.py",   "*.spm",   "LICENSE*", "NOTICE*"};
/// These describe the stored weights, and would be wrong about the new ones.
constexpr const char* kStale[] = {"config.json", "*.index.json", "quant_cfg.json"};

bool is_companion(const std::string& name) {
  const auto matches = [&](const char* pattern) {
    return fnmatch(pattern, name.c_str(), FNM_PERIOD) == 0;
  };
  const auto is_settings_of = [&](const checkpoint::Dialect& dialect) {
    return std::ranges::find(dialect.side_files, name) != dialect.side_files.end();
  };
  return std::ranges::any_of(kCompanions, matches) && std::ranges::none_of(kStale, matches) &&
         std::ranges::none_of(checkpoint::dialects(), is_settings_of);
}

fs::path real_folder_of(const fs::path& path) {
  std::error_code ignored;
  return fs::weakly_canonical(path, ignored).parent_path();
}

/// A hub cache keeps all of a model's files in one folder of blobs.
void check_is_the_models(const checkpoint::Folder& folder, const std::string& name) {
  const fs::path home = real_folder_of(folder.path() / name);
  std::error_code ignored;
  const fs::path model = fs::weakly_canonical(folder.path(), ignored);
  if (home == model || fs::equivalent(home, model / "../../blobs", ignored) ||
      home == real_folder_of(folder.path() / "config.json")) {
    return;
  }
  fail(
      "{}: this links to a file in {}, away from the model's own; put a copy in its place if it "
      "belongs to the model",
      (folder.path() / name).string(), home.string());
}

}  // namespace

std::vector<std::pair<std::string, checkpoint::File>> companion_files(
    const checkpoint::Folder& folder) {
  std::vector<std::pair<std::string, checkpoint::File>> files;
  for (const std::string& name : folder.names()) {
    std::error_code ignored;
    const fs::path path = folder.path() / name;
    if (!is_companion(name) || fs::is_directory(path, ignored)) continue;
    // A package's __init__.py is rightly empty.
    files.emplace_back(name,
                       fs::file_size(path, ignored) == 0 ? checkpoint::File{} : folder.open(name));
    check_is_the_models(folder, name);
  }
  return files;
}

}  // namespace sprat::tools
