#include "checkpoint/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/text.h"

namespace sprat::checkpoint {

OutputFile::OutputFile(std::filesystem::path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to_write();
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::write(int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_to_write();
    bytes = bytes.subspan(written);
    offset += written;
  }
}

void OutputFile::start_storing() const {
#ifdef __linux__
  sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
}

void OutputFile::finish() const {
  if (fsync(descriptor_) != 0) fail_to_write();
}

void OutputFile::fail_to_write() const {
  const std::string cause = std::generic_category().message(errno);
  fail("{}: cannot write the file: {}", path_.string(), cause);
}

void write_file(const std::filesystem::path& path, std::string_view content) {
  const OutputFile file(path);
  file.write(0, std::as_bytes(std::span(content)));
  file.finish();
}

}  // namespace sprat::checkpoint
