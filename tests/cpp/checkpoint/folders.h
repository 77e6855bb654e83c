#pragma once

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace sprat {

namespace fs = std::filesystem;

inline const fs::path kSamples = "tests/data/checkpoints";

/// Larger inputs that are kept outside the repository, and may be absent.
inline fs::path shared_folder() {
  const char* chosen = std::getenv("SPRAT_SHARED");
  return chosen != nullptr ? chosen : "../shared";
}

inline std::vector<fs::path> folders_in(const fs::path& parent) {
  std::vector<fs::path> folders;
  for (const auto& entry : fs::directory_iterator(parent)) {
    if (entry.is_directory()) folders.push_back(entry.path());
  }
  std::ranges::sort(folders);
  return folders;
}

inline std::string read_file(const fs::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

/// A folder that is removed with this object.
class ScratchFolder {
 public:
  ScratchFolder() {
    std::string pattern = fs::temp_directory_path() / "sprat-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("no temporary folder");
    path_ = pattern;
  }
  explicit ScratchFolder(const fs::path& original) : ScratchFolder() { fs::copy(original, path_); }
  ~ScratchFolder() { fs::remove_all(path_); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const fs::path& path() const { return path_; }

  void write(const std::string& name, std::string_view content) const {
    fs::remove(path_ / name);
    std::ofstream(path_ / name, std::ios::binary) << content;
  }

 private:
  fs::path path_;
};

}  // namespace sprat
