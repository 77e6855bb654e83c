#include "checkpoint/folder.h"

#include <algorithm>
#include <utility>

#include "checkpoint/mapped_file.h"
#include "core/text.h"

namespace sprat::checkpoint {

namespace fs = std::filesystem;

Folder::Folder(fs::path path) : path_(std::move(path)) {
  if (std::error_code error; !fs::is_directory(path_, error)) {
    fail("{}: {}; needed a model's folder", path_.string(),
         error ? error.message() : "this is a file");
  }
}

Folder::Folder(fs::path name, FileHeads heads)
    : path_(std::move(name)), heads_(std::make_shared<const FileHeads>(std::move(heads))) {}

bool Folder::has(std::string_view name) const {
  return heads_ ? heads_->contains(name) : is_listed(path_ / name);
}

std::vector<std::string> Folder::names() const {
  std::vector<std::string> names;
  if (heads_) {
    for (const auto& [name, head] : *heads_) names.push_back(name);
    return names;
  }
  std::error_code error;
  for (fs::directory_iterator file(path_, error), end; file != end; file.increment(error)) {
    names.push_back(file->path().filename().string());
  }
  std::ranges::sort(names);
  return names;
}

File Folder::open(std::string_view name) const {
  const std::string path = (path_ / name).string();
  File file;
  if (!heads_) {
    const auto mapping = std::make_shared<const MappedFile>(path);
    file = {path, mapping->bytes(), mapping->bytes().size(), mapping};
  } else if (const auto found = heads_->find(name); found != heads_->end()) {
    const auto& [bytes, size] = found->second;
    file = {path, bytes, static_cast<size_t>(std::max<int64_t>(size, std::ssize(bytes))), heads_};
  } else {
    fail("{}: the model has no such file", path);
  }
  if (file.size == 0) fail("{}: the file is empty", path);
  if (file.bytes.starts_with("version https://git-lfs")) {
    fail("{}: found a Git LFS pointer in place of the file; run `git lfs pull`", path);
  }
  return file;
}

}  // namespace sprat::checkpoint
