#include "tools/staged_folder.h"

#include <random>
#include <system_error>

#include "checkpoint/mapped_file.h"
#include "core/text.h"

namespace sprat::tools {
namespace {

namespace fs = std::filesystem;

/// Absolute, and with no slash at the end.
fs::path with_own_name(const fs::path& out) {
  std::error_code error;
  fs::path path = fs::absolute(out, error);
  if (error) fail("cannot write a model to '{}': {}", out.string(), error.message());
  while (!path.has_filename() && path.has_relative_path()) path = path.parent_path();
  return path;
}

}  // namespace

void check_is_new(const fs::path& out) {
  if (!checkpoint::is_listed(with_own_name(out))) return;
  fail("{}: this exists already, and nothing is ever overwritten; name a new folder", out.string());
}

StagedFolder::StagedFolder(const fs::path& out, int64_t bytes) : out_(with_own_name(out)) {
  const fs::path parent = out_.parent_path();
  std::error_code error;
  fs::create_directories(parent, error);
  if (error) fail("{}: cannot make the folder: {}", parent.string(), error.message());
  // Some network file systems report no size at all.
  const fs::space_info space = fs::space(parent, error);
  if (!error && space.capacity != 0 && space.available < static_cast<uintmax_t>(bytes)) {
    fail("{}: found {} bytes free on the disk, needed {}", out_.string(), space.available, bytes);
  }
  const fs::path staged =
      parent / text(".{}.partial-{:08x}", out_.filename().string(), std::random_device()());
  if (!fs::create_directory(staged, error)) {
    fail("{}: cannot make the folder: {}", staged.string(), error ? error.message() : "it exists");
  }
  staged_ = staged;
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  if (!staged_.empty()) fs::remove_all(staged_, ignored);
}

void StagedFolder::publish() {
  // Should something appear at the name meanwhile, a rename replaces only an empty folder.
  check_is_new(out_);
  std::error_code error;
  fs::rename(staged_, out_, error);
  if (error) fail("{}: cannot give the folder its name: {}", out_.string(), error.message());
  staged_.clear();
}

}  // namespace sprat::tools
