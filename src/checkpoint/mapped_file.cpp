#include "checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/text.h"

namespace sprat::checkpoint {
namespace {

struct Descriptor {
  int value;
  ~Descriptor() {
    if (value >= 0) close(value);
  }
};

[[noreturn]] void fail_to_read(const std::filesystem::path& path, int error) {
  if (error == ENOENT && is_listed(path)) {
    fail("{}: the link's target is missing; download the file again", path.string());
  }
  fail("{}: cannot read the file: {}", path.string(), std::generic_category().message(error));
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status{};
  if (file.value < 0 || fstat(file.value, &status) != 0) fail_to_read(path, errno);
  if (!S_ISREG(status.st_mode)) fail("{}: this is not a regular file", path.string());
  size_ = status.st_size;
  if (size_ == 0) return;
  data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.value, 0);
  if (data_ == MAP_FAILED) fail_to_read(path, errno);
}

MappedFile::~MappedFile() {
  if (size_ != 0) munmap(data_, size_);
}

void MappedFile::release_pages() const { madvise(data_, size_, MADV_DONTNEED); }

bool is_listed(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

}  // namespace sprat::checkpoint
