#pragma once

#include <cstdint>
#include <filesystem>

namespace sprat::tools {

/// Throws if anything is at the path, even a broken link.
void check_is_new(const std::filesystem::path& out);

/// A folder that is filled under a hidden name beside its own, and removed unless it is published.
class StagedFolder {
 public:
  /// Throws unless the disk has room for `bytes`.
  StagedFolder(const std::filesystem::path& out, int64_t bytes);
  ~StagedFolder();
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;

  const std::filesystem::path& path() const { return staged_; }

  /// Gives it its name, in one step.
  void publish();

 private:
  std::filesystem::path out_;
  std::filesystem::path staged_;  ///< Empty once published.
};

}  // namespace sprat::tools
