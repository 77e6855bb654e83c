#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <map>
#include <unordered_map>
#include <utility>

#include "checkpoint/json.h"
#include "checkpoint/tensor_table.h"
#include "core/arithmetic.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "tensors are used as they are stored");

constexpr size_t kLengthBytes = 8;

constexpr std::pair<std::string_view, DType> kTypeNames[] = {
    {"F64", DType::F64},      {"F32", DType::F32},      {"F16", DType::F16},
    {"BF16", DType::BF16},    {"F8_E4M3", DType::E4M3}, {"F8_E5M2", DType::E5M2},
    {"F8_E8M0", DType::E8M0}, {"I64", DType::I64},      {"I32", DType::I32},
    {"I16", DType::I16},      {"I8", DType::I8},        {"U64", DType::U64},
    {"U32", DType::U32},      {"U16", DType::U16},      {"U8", DType::U8},
    {"BOOL", DType::Bool}};

DType parse_dtype(const Json& name) {
  for (const auto& [spelling, dtype] : kTypeNames) {
    if (spelling == name.string()) return dtype;
  }
  name.reject("a type that sprat reads");
}

/// The JSON between the length that opens the file and the data.
std::string_view header_of(const File& file) {
  const std::string_view bytes = file.bytes;
  if (bytes.size() < kLengthBytes) {
    fail("{}: the file is truncated: found {} bytes, too few for a header", file.path,
         bytes.size());
  }
  const auto length = load_unaligned<uint64_t>(bytes.data());
  if (length == 0) {
    fail("{}: the file starts with zeros, as an unfinished download may; needed a header",
         file.path);
  }
  if (length > kMaxHeaderBytes) {
    fail("{}: not a safetensors file, or its header of {} bytes is over the limit of {}", file.path,
         length, kMaxHeaderBytes);
  }
  if (length > bytes.size() - kLengthBytes) {
    fail("{}: the file is truncated: found {} bytes, needed {} for the header alone", file.path,
         bytes.size(), length + kLengthBytes);
  }
  return bytes.substr(kLengthBytes, length);
}

struct Entry {
  Tensor tensor;
  Range bytes;
};

Entry parse_entry(const Json& description) {
  Entry entry;
  Tensor& tensor = entry.tensor;
  tensor.name = description.key();
  if (tensor.name.size() > kMaxNameBytes) {
    fail("{}: found a name of {} bytes, over the limit of {}", description.place(),
         tensor.name.size(), kMaxNameBytes);
  }
  tensor.dtype = parse_dtype(description["dtype"]);
  const Json shape = description["shape"];
  if (!shape.is_list()) shape.reject("a list");
  if (shape.size() > kMaxAxes) shape.reject(text("at most {} axes", kMaxAxes));
  for (const Json& extent : shape.items()) tensor.shape.push_back(extent.integer());
  if (!is_valid_shape(tensor.shape)) {
    fail("{}: {} is not a possible shape", description.place(), to_string(tensor.shape));
  }
  const Json offsets = description["data_offsets"];
  if (!offsets.is_list() || offsets.size() != 2) offsets.reject("a list of 2");
  const std::vector<Json> ends = offsets.items();
  entry.bytes = {ends[0].integer(), ends[1].integer()};
  if (entry.bytes.begin < 0 || entry.bytes.end < entry.bytes.begin ||
      entry.bytes.size() != tensor.nbytes()) {
    fail("{}: found offsets {} to {}, needed {} bytes for {} {}", description.place(),
         entry.bytes.begin, entry.bytes.end, tensor.nbytes(), to_string(tensor.dtype),
         to_string(tensor.shape));
  }
  return entry;
}

void check_tiling(std::vector<Entry>& entries, int64_t data_bytes, const std::string& file) {
  std::ranges::sort(entries, {}, [](const Entry& entry) {
    return std::pair(entry.bytes.begin, entry.bytes.end);
  });
  int64_t covered = 0;
  std::string_view previous;
  for (const auto& [tensor, bytes] : entries) {
    if (bytes.begin < covered) fail("{}: {} overlaps {}", file, tensor.name, previous);
    if (bytes.begin > covered) {
      fail("{}: found a gap of {} bytes before {}", file, bytes.begin - covered, tensor.name);
    }
    covered = bytes.end;
    previous = tensor.name;
  }
  if (covered > data_bytes) {
    fail("{}: the file is truncated: found {} bytes of tensor data, needed {}", file, data_bytes,
         covered);
  }
  if (covered < data_bytes) {
    fail("{}: found {} stray bytes after the last tensor", file, data_bytes - covered);
  }
}

/// Judges the name alone: in a hub cache, every file is a link that leaves the folder.
bool stays_inside(std::string_view name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string_view::npos && path.is_relative() &&
         std::ranges::none_of(path, [](const fs::path& part) { return part == ".."; });
}

/// Which shard holds each tensor.
class ShardIndex {
 public:
  explicit ShardIndex(const File& file)
      : path_(file.path), weight_map_(Json::parse(file.bytes, path_)["weight_map"]) {
    if (weight_map_.is_empty()) weight_map_.reject("the shard of each tensor");
    check_tensor_count(path_, weight_map_.size());
    shard_of_.reserve(weight_map_.size());
    for (const Json& entry : weight_map_.members()) {
      auto& names = names_in_[entry.string()];
      if (names.empty() && !stays_inside(entry.string())) entry.reject("a file inside the folder");
      if (names_in_.size() > kMaxShards) {
        fail("{}: found more shards than the limit of {}", path_, kMaxShards);
      }
      names.push_back(entry.key());
      shard_of_[entry.key()] = entry.string();
    }
  }

  std::vector<std::string> shards() const {
    std::vector<std::string> shards;
    shards.reserve(names_in_.size());
    for (const auto& listed : names_in_) shards.emplace_back(listed.first);
    return shards;
  }

  std::vector<Tensor> read(const Folder& folder, Faults faults) const {
    std::vector<Tensor> tensors;
    tensors.reserve(shard_of_.size());
    size_t header_bytes = 0;
    for (const auto& listed : names_in_) {
      const std::string_view shard = listed.first;
      faults.attempt([&] {
        if (!folder.has(shard)) {
          fail("{}: this shard is missing, and {} names it", (folder.path() / shard).string(),
               path_);
        }
        const File file = folder.open(shard);
        header_bytes += header_of(file).size();
        if (header_bytes <= Json::kMaxBytes) add_shard(shard, file, tensors);
      });
      // One large file under many names would otherwise take any amount of time.
      if (header_bytes > Json::kMaxBytes) {
        fail("{}: the headers of its shards are over the limit of {} bytes in all", path_,
             Json::kMaxBytes);
      }
      check_tensor_count(path_, tensors.size());
    }
    return tensors;
  }

 private:
  void add_shard(std::string_view shard, const File& file, std::vector<Tensor>& tensors) const {
    std::vector<Tensor> stored = read_safetensors(file);
    for (const std::string_view name : names_in_.at(shard)) {
      if (!std::ranges::binary_search(stored, name, std::less{}, &Tensor::name)) {
        fail("{}: {} is missing, and {} places it here", file.path, name, path_);
      }
    }
    for (Tensor& tensor : stored) {
      // The index settles which shard's copy counts. A tensor that it leaves out is kept.
      const auto listed = shard_of_.find(tensor.name);
      if (listed == shard_of_.end() || listed->second == shard)
        tensors.push_back(std::move(tensor));
    }
  }

  std::string path_;
  Json weight_map_;  ///< Holds the characters of the names below.
  std::unordered_map<std::string_view, std::string_view> shard_of_;
  std::map<std::string_view, std::vector<std::string_view>> names_in_;
};

/// AutoGPTQ names its file for the settings, as in gptq_model-4bit-128g.safetensors.
bool is_auto_gptqs(std::string_view name) {
  return name.starts_with("gptq_model-") && name.ends_with(".safetensors");
}

[[noreturn]] void fail_without_weights(const Folder& folder, std::span<const std::string> names) {
  constexpr std::pair<std::string_view, std::string_view> kHints[] = {
      {".safetensors", "rename it, or add an index that names it"},
      {".bin", "pickle files can run code, so convert them to safetensors"},
      {".pt", "pickle files can run code, so convert them to safetensors"},
      {".pth", "pickle files can run code, so convert them to safetensors"},
      {".gguf", "sprat does not read GGUF"}};
  const std::string needed = text("needed {} or {}", kSingleFile, kIndexFile);
  for (const auto& [extension, hint] : kHints) {
    for (const std::string& name : names) {
      if (!name.ends_with(extension)) continue;
      fail("{}: found {}, {}; {}", folder.path().string(), name, needed, hint);
    }
  }
  fail("{}: found no weights, {}", folder.path().string(), needed);
}

}  // namespace

std::string_view safetensors_name(DType dtype) {
  return std::ranges::find_if(kTypeNames, [&](const auto& name) { return name.second == dtype; })
      ->first;
}

std::vector<Tensor> read_safetensors(const File& file) {
  const std::string_view header = header_of(file);
  const size_t data_start = kLengthBytes + header.size();
  const Json descriptions = Json::parse(header, file.path);
  check_tensor_count(file.path, descriptions.size());
  std::vector<Entry> entries;
  for (const Json& description : descriptions.members()) {
    if (description.key() != "__metadata__") entries.push_back(parse_entry(description));
  }
  check_tiling(entries, static_cast<int64_t>(file.size - data_start), file.path);
  std::vector<Tensor> tensors;
  tensors.reserve(entries.size());
  for (auto& [tensor, bytes] : entries) {
    if (file.bytes.size() == file.size) {
      tensor.data =
          reinterpret_cast<const std::byte*>(file.bytes.data()) + data_start + bytes.begin;
    }
    tensor.owner = file.owner;
    tensors.push_back(std::move(tensor));
  }
  std::ranges::sort(tensors, {}, &Tensor::name);
  if (const auto twice = std::ranges::adjacent_find(tensors, {}, &Tensor::name);
      twice != tensors.end()) {
    fail("{}: {}: found two tensors of this name", file.path, twice->name);
  }
  return tensors;
}

std::vector<std::string> shard_names(const Folder& folder) {
  if (!folder.has(kIndexFile)) return {};
  return ShardIndex(folder.open(kIndexFile)).shards();
}

std::vector<Tensor> read_model_tensors(const Folder& folder, Faults faults) {
  if (folder.has(kSingleFile)) return read_safetensors(folder.open(kSingleFile));
  if (folder.has(kIndexFile)) return ShardIndex(folder.open(kIndexFile)).read(folder, faults);
  const std::vector<std::string> names = folder.names();
  if (std::ranges::count_if(names, is_auto_gptqs) != 1) fail_without_weights(folder, names);
  return read_safetensors(folder.open(*std::ranges::find_if(names, is_auto_gptqs)));
}

}  // namespace sprat::checkpoint
