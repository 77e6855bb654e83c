#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "sprat/file_head.h"

namespace sprat::checkpoint {

struct File {
  std::string path;                   ///< For error messages.
  std::string_view bytes;             ///< All of the file, or its head.
  size_t size = 0;                    ///< Of the whole file.
  std::shared_ptr<const void> owner;  ///< Keeps `bytes` alive. On disk it is a `MappedFile`.
};

/// Where a model's files are read from: a folder on disk, or the heads of files kept elsewhere.
class Folder {
 public:
  /// Throws unless this is a folder.
  explicit Folder(std::filesystem::path path);
  Folder(std::filesystem::path name, FileHeads heads);

  const std::filesystem::path& path() const { return path_; }
  bool is_on_disk() const { return !heads_; }

  /// A broken link counts, so that opening it reports it.
  bool has(std::string_view name) const;
  /// In alphabetical order, and without what is in folders below.
  std::vector<std::string> names() const;
  /// Throws for a file with no content of its own, such as a Git LFS pointer.
  File open(std::string_view name) const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const FileHeads> heads_;  ///< Null on disk.
};

}  // namespace sprat::checkpoint
