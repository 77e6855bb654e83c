#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <utility>

namespace sprat::checkpoint {

/// A whole file, mapped read-only. It holds no descriptor, so a model may have any number of
/// shards.
class MappedFile {
 public:
  /// Follows symbolic links. Throws for anything but a regular file.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::string_view bytes() const { return {static_cast<const char*>(data_), size_}; }

  /// Takes the pages out of the process's resident memory. Reading them brings them back.
  void release_pages() const;
  /// Also frees the tables that mapped them, a 512th of all that was read. It maps the file again
  /// in place, so it costs more, and does nothing if the path now leads to another file.
  void release_page_tables() const;

 private:
  std::filesystem::path path_;
  std::pair<uint64_t, uint64_t> identity_;  ///< The device and the inode.
  void* data_ = nullptr;
  size_t size_ = 0;
};

/// Whether the folder lists this path. A broken link counts, so that opening it reports it.
bool is_listed(const std::filesystem::path& path);

}  // namespace sprat::checkpoint
