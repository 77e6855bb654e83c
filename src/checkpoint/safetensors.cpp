#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <map>
#include <unordered_map>
#include <utility>

#include "checkpoint/json.h"
#include "checkpoint/mapped_file.h"
#include "checkpoint/tensor_table.h"
#include "core/arithmetic.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "tensors are used as they are stored");

constexpr std::string_view kSingleFile = "model.safetensors";
constexpr std::string_view kIndexFile = "model.safetensors.index.json";
constexpr size_t kLengthBytes = 8;

DType parse_dtype(const Json& name) {
  using enum DType;
  constexpr std::pair<std::string_view, DType> kNames[] = {
      {"F64", F64},      {"F32", F32},      {"F16", F16},      {"BF16", BF16},
      {"F8_E4M3", E4M3}, {"F8_E5M2", E5M2}, {"F8_E8M0", E8M0}, {"I64", I64},
      {"I32", I32},      {"I16", I16},      {"I8", I8},        {"U64", U64},
      {"U32", U32},      {"U16", U16},      {"U8", U8},        {"BOOL", Bool}};
  for (const auto& [spelling, dtype] : kNames) {
    if (spelling == name.string()) return dtype;
  }
  name.reject("a type that sprat reads");
}

/// The JSON between the length that opens the file and the data.
std::string_view header_of(std::string_view bytes, const std::string& file) {
  if (bytes.size() < kLengthBytes) {
    fail("{}: the file is truncated: found {} bytes, too few for a header", file, bytes.size());
  }
  const auto length = load_unaligned<uint64_t>(bytes.data());
  if (length > Json::kMaxBytes) {
    fail("{}: not a safetensors file, or its header of {} bytes is over the limit of {}", file,
         length, Json::kMaxBytes);
  }
  if (length > bytes.size() - kLengthBytes) {
    fail("{}: the file is truncated: found {} bytes, needed {} for the header alone", file,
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
  tensor.dtype = parse_dtype(description["dtype"]);
  const Json shape = description["shape"];
  if (!shape.is_list()) shape.reject("a list");
  for (const Json& extent : shape.items()) tensor.shape.push_back(extent.integer());
  if (!is_valid_shape(tensor.shape)) {
    fail("{}: {} is not a possible shape", description.place(), to_string(tensor.shape));
  }
  const Json offsets = description["data_offsets"];
  const std::vector<Json> ends = offsets.items();
  if (ends.size() != 2) offsets.reject("a list of 2");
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

std::vector<Tensor> read_shards(const fs::path& folder) {
  const std::string index = (folder / kIndexFile).string();
  const Json weight_map = Json::parse(MappedFile(index).bytes(), index)["weight_map"];
  if (weight_map.is_empty()) weight_map.reject("the shard of each tensor");
  std::unordered_map<std::string_view, std::string_view> shard_of;
  std::map<std::string_view, std::vector<std::string_view>> names_in;
  for (const Json& entry : weight_map.members()) {
    auto& names = names_in[entry.string()];
    if (names.empty() && !stays_inside(entry.string())) entry.reject("a file inside the folder");
    names.push_back(entry.key());
    shard_of[entry.key()] = entry.string();
  }
  std::vector<Tensor> tensors;
  for (const auto& [shard, names] : names_in) {
    const fs::path path = folder / shard;
    if (!is_listed(path)) fail("{}: this shard is missing, and {} names it", path.string(), index);
    const TensorTable stored(read_safetensors(path));
    for (const std::string_view name : names) {
      if (stored.find(name) == nullptr) {
        fail("{}: {} is missing, and {} places it here", path.string(), name, index);
      }
    }
    for (const Tensor& tensor : stored.all()) {
      // The index settles which shard's copy counts. A tensor that it leaves out is kept.
      const auto listed = shard_of.find(tensor.name);
      if (listed == shard_of.end() || listed->second == shard) tensors.push_back(tensor);
    }
  }
  return tensors;
}

/// AutoGPTQ names its file for the settings, as in gptq_model-4bit-128g.safetensors.
std::vector<fs::path> auto_gptq_files(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; file != end; file.increment(error)) {
    const std::string name = file->path().filename().string();
    if (name.starts_with("gptq_model-") && name.ends_with(".safetensors"))
      files.push_back(file->path());
  }
  return files;
}

[[noreturn]] void fail_without_weights(const fs::path& folder) {
  constexpr std::pair<std::string_view, std::string_view> kHints[] = {
      {".safetensors", "rename it, or add an index that names it"},
      {".bin", "pickle files can run code, so convert them to safetensors"},
      {".pt", "pickle files can run code, so convert them to safetensors"},
      {".pth", "pickle files can run code, so convert them to safetensors"},
      {".gguf", "sprat does not read GGUF"}};
  const std::string needed = text("needed {} or {}", kSingleFile, kIndexFile);
  for (const auto& [extension, hint] : kHints) {
    std::error_code error;
    for (fs::directory_iterator file(folder, error), end; file != end; file.increment(error)) {
      if (file->path().extension() != extension) continue;
      fail("{}: found {}, {}; {}", folder.string(), file->path().filename().string(), needed, hint);
    }
  }
  fail("{}: found no weights, {}", folder.string(), needed);
}

}  // namespace

std::vector<Tensor> read_safetensors(const fs::path& path) {
  const std::string file = path.string();
  const auto mapping = std::make_shared<const MappedFile>(path);
  const std::string_view header = header_of(mapping->bytes(), file);
  const std::string_view data = mapping->bytes().substr(kLengthBytes + header.size());
  std::vector<Entry> entries;
  for (const Json& description : Json::parse(header, file).members()) {
    if (description.key() != "__metadata__") entries.push_back(parse_entry(description));
  }
  check_tiling(entries, std::ssize(data), file);
  std::vector<Tensor> tensors;
  tensors.reserve(entries.size());
  for (auto& [tensor, bytes] : entries) {
    tensor.data = reinterpret_cast<const std::byte*>(data.data()) + bytes.begin;
    tensor.owner = mapping;
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

std::vector<Tensor> read_model_tensors(const fs::path& folder) {
  if (is_listed(folder / kSingleFile)) return read_safetensors(folder / kSingleFile);
  if (is_listed(folder / kIndexFile)) return read_shards(folder);
  if (const auto files = auto_gptq_files(folder); files.size() == 1)
    return read_safetensors(files.front());
  fail_without_weights(folder);
}

}  // namespace sprat::checkpoint
