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
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit Descriptor(const std::filesystem::path& path)
      : value(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)),
        is_open(value >= 0 && fstat(value, &status) == 0) {}
  ~Descriptor() {
    if (value >= 0) close(value);
  }

  std::pair<uint64_t, uint64_t> identity() const { return {status.st_dev, status.st_ino}; }

  struct stat status{};
  int value;
  bool is_open;
};

[[noreturn]] void fail_to_read(const std::filesystem::path& path, int error) {
  if (error == ENOENT && is_listed(path)) {
    fail("{}: the link's target is missing; download the file again", path.string());
  }
  fail("{}: cannot read the file: {}", path.string(), std::generic_category().message(error));
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) : path_(path) {
  const Descriptor file(path);
  if (!file.is_open) fail_to_read(path, errno);
  if (!S_ISREG(file.status.st_mode)) fail("{}: this is not a regular file", path.string());
  identity_ = file.identity();
  size_ = file.status.st_size;
  if (size_ == 0) return;
  data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.value, 0);
  if (data_ == MAP_FAILED) fail_to_read(path, errno);
}

MappedFile::~MappedFile() {
  if (size_ != 0) munmap(data_, size_);
}

void MappedFile::release_pages() const { madvise(data_, size_, MADV_DONTNEED); }

void MappedFile::release_page_tables() const {
  const Descriptor file(path_);
  if (!file.is_open || file.identity() != identity_ || size_ == 0) return;
  if (mmap(data_, size_, PROT_READ, MAP_PRIVATE | MAP_FIXED, file.value, 0) == MAP_FAILED) {
    fail_to_read(path_, errno);
  }
}

bool is_listed(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

}  // namespace sprat::checkpoint
