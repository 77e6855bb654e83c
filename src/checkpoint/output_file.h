#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace sprat::checkpoint {

/// A new file, written in any order and from any threads. Every failure names it.
class OutputFile {
 public:
  /// Throws if the path exists.
  explicit OutputFile(std::filesystem::path path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(int64_t offset, std::span<const std::byte> bytes) const;
  /// Has the system begin to store what was written, while the caller computes more.
  void start_storing() const;
  /// Returns once all of it is on disk. Some file systems report a full disk only here.
  void finish() const;

 private:
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  int descriptor_;
};

void write_file(const std::filesystem::path& path, std::string_view content);

}  // namespace sprat::checkpoint
